"""Trains a masked language model in a loop of your own. Copy it and change what you like.

python scripts/train_mlm.py corpus.txt model --steps 2000

`fe.prepare` gives the parts of `flax-embed train`, with its defaults, and takes its settings.
Each part can be replaced: `fe.Trainer` takes any Optax optimiser and any objective.
"""

import argparse

import flax_embed as fe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("out")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    fe.tune_process()

    setup = fe.prepare(args.corpus, steps=args.steps)
    print(setup.plan.optimization)
    model = setup.model()
    trainer = setup.trainer(model.encoder)

    for step, rate in enumerate(setup.plan.loop().rates()):
        metrics = trainer.step(setup.batch(step), rate)
        if step % 100 == 0:  # Reading a value waits for the device, so do it seldom.
            print(f"step {step}: loss {metrics.loss_sum / metrics.targets:.3f}")

    model.encoder = trainer.whole_model()
    scores = setup.task.final_scores(model.encoder)
    print(f"held-out loss {scores['valid_loss']:.3f}, unigram loss {scores['unigram_loss']:.3f}")
    model.save(args.out)


if __name__ == "__main__":
    main()
