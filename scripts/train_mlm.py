"""Trains a masked language model from the public parts. Copy it and change what you like.

python scripts/train_mlm.py corpus.txt model --steps 2000
"""

import argparse
from functools import partial

from flax import nnx

import flax_embed as fe

LENGTH, BATCH_SIZE, MASK_RATE = 128, 16, 0.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("out")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    fe.tune_process()

    corpus = fe.Corpus(args.corpus)
    tokenizer = fe.corpus_tokenizer(corpus)
    text, held_out = fe.tokenize(corpus, tokenizer).hold_out()
    rows = fe.PackedText(text, tokenizer, LENGTH)

    precision = fe.fastest_precision()
    config = fe.EncoderConfig.preset(
        "modern", "tiny", vocab_size=tokenizer.size, padding_id=tokenizer.pad_id, max_length=LENGTH
    )
    table_init = fe.from_contexts(text.sample())
    encoder = fe.Encoder(config, dtype=precision, embedding_init=table_init, rngs=nnx.Rngs(0))
    fe.start_at_unigram(encoder, text.counts)
    fe.start_at_neighbours(encoder)

    schedule = fe.optim.warmup_stable_decay(2e-3, args.steps)
    optimizer = fe.optim.embedding_groups(
        schedule, optimizer="muon", muon_dtype=precision, embedding_rate=0.75
    )
    print(optimizer.describe(nnx.state(encoder, nnx.Param)))

    trainer = fe.Trainer(encoder, optimizer, partial(fe.task_loss, negatives=1024), donate=True)
    for step in range(args.steps):
        batch = fe.training_batch(rows, step, batch_size=BATCH_SIZE, rate=MASK_RATE)
        metrics = trainer.step(batch)
        if step % 100 == 0:  # Reading a value waits for the device, so do it seldom.
            print(f"step {step}: loss {metrics.loss_sum / metrics.targets:.3f}")

    scores = fe.score_tokens(trainer.model, fe.evaluation_examples(held_out, tokenizer, LENGTH))
    loss, unigram = scores.summary()["loss"], scores.unigram_loss(text.counts)
    print(f"held-out loss {loss:.3f}, unigram loss {unigram:.3f}")
    fe.Model(trainer.model, tokenizer).save(args.out)


if __name__ == "__main__":
    main()
