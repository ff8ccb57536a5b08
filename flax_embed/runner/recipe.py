"""Every setting of a run, and every default.

A spec declares some settings: each field is a keyword, a flag and a TOML key. A constant default
stands in the declaration. The others come from the pure function below the spec, and the field's
docstring puts the rule in words. That docstring is the flag's `--help`, so this file loads no JAX.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

from flax_embed._base import options
from flax_embed._base.options import MOST_TOKENS
from flax_embed._base.outputs import Outputs
from flax_embed.encoder.config import SIZES, EncoderConfig
from flax_embed.runner.settings import Command, Overrides, Setting, Spec, setting
from flax_embed.runner.tasks import TASKS

if TYPE_CHECKING:
    from flax_embed._base.hardware import Hardware

MOST_STEPS = 20_000_000
BUDGETS = ("steps", "minutes", "epochs")


class DataSize(NamedTuple):
    """How much there is to train on: the tokens of a corpus, or some labelled examples."""

    sequences: int
    tokens: int = 0
    examples: int = 0
    pairs: bool = False


def from_scratch(asked: Overrides) -> bool:
    """Whether the run starts from a new model, not a pretrained one."""
    return asked.command == "train" and "from_model" not in asked


# The inputs. These are read before there is a plan, and None means that there is no such input.


class Inputs(Spec):
    """What every command starts from."""

    seed: int = setting(0, ge=0, lt=2**31)
    """Seed of weights, data order, masks and dropout."""
    revision: str | None = setting(None, scope="free")
    """Branch, tag or commit of a Hugging Face model. Default: main."""
    encoding: str = setting("utf-8", scope="free")
    """Encoding of files with no byte-order mark."""
    text_column: str | None = setting(None)
    """Column or JSON key that holds the text. Default: one with a usual name."""


class CorpusInputs(Spec):
    """How a corpus is read."""

    documents: options.Documents = setting("auto")
    """What a document is in a text file."""
    terms: str | None = setting(None)
    """File of terms, each to become one token."""


class Prediction(Spec):
    """What `finetune` trains for."""

    task: str = setting(choices=TASKS)
    """What to predict. Default: it follows from the labels."""


class LabelledInputs(Spec):
    """How labelled data is read."""

    pair_column: str | None = setting(None)
    """Column that holds a pair's second text. Default: one with a usual name, if any."""
    label_column: str | None = setting(None)
    """Column that holds the label. Default: one with a usual name."""
    long: options.LongText = setting("windows")
    """What to do with texts past --max-length."""


class Launch(Spec):
    """How this process finds the others."""

    distributed: bool = setting(False, scope="local")
    """Join the other hosts on Cloud TPU or Slurm."""
    coordinator: str | None = setting(None, scope="local")
    """Elsewhere, HOST:PORT of process 0."""
    processes: int | None = setting(None, ge=1, scope="local")
    """Number of processes."""
    process_id: int | None = setting(None, ge=0, scope="local")
    """Index of this process."""


class StartingPoint(Spec):
    """The model or the tokenizer that `train` starts from."""

    from_model: str | None = setting(None)
    """Pretrained model: a folder or a Hugging Face name."""
    tokenizer: str | None = setting(None, scratch=True)
    """Tokenizer: a folder or a Hugging Face name. Default: one is learned."""
    vocab_size: int | None = setting(None, ge=1, le=MOST_TOKENS, scratch=True)
    """Size of the learned vocabulary. Default: the alphabet + 2 · √characters, up to 32768."""
    cased: bool = setting(False, scratch=True)
    """Keep upper case in the learned tokenizer."""
    push_from_centre: float = setting(0.0, ge=0)
    """Push the commonest tenth of the token embeddings from their mean by this share."""


# The model.


class SequenceLength(Spec):
    """How many tokens the model trains on at once."""

    max_length: int = setting(ge=3, le=2**17)
    """Sequence length, in tokens.

    Default in train: 128 on a CPU, 512 on an accelerator; at most the --from model's.
    Default in adapt: 128 on a CPU, 512 on an accelerator; at most the model's.
    Default in finetune: 512, or the model's if that is less.
    """


def sequence_length(
    asked: Overrides, hardware: "Hardware", pretrained: EncoderConfig | None = None
) -> SequenceLength:
    """Attention is dear on a CPU, but fine-tuning pays only for the texts' own lengths."""
    length = 128 if hardware.on_cpu and asked.command != "finetune" else 512
    if pretrained is not None:
        length = min(length, pretrained.max_length)
    return asked.apply(SequenceLength(max_length=length))


class PositionExtension(Spec):
    """How a pretrained model reaches a sequence length past its own."""

    extend: options.Lengthening = setting()
    """How to extend a pretrained model's positions to a longer --max-length.

    Default: interpolate learned positions, yarn for RoPE, extrapolate the others.
    """


def position_extension(asked: Overrides, pretrained: EncoderConfig) -> PositionExtension:
    """Takes what measures best. YaRN cannot follow an earlier interpolation of RoPE."""
    method: options.Lengthening = "extrapolate"
    if pretrained.positions == "learned":
        method = "interpolate"
    elif pretrained.positions == "rope" and pretrained.rope_scaling["rope_type"] != "linear":
        method = "yarn"
    return asked.apply(PositionExtension(extend=method))


class Regularization(Spec):
    """A pretrained model keeps its own dropout rates unless this is given."""

    dropout: float = setting(ge=0, lt=1)
    """Dropout rate throughout, the head included. Default: a pretrained model's own, else 0."""


def regularization(asked: Overrides) -> Regularization:
    """A new model sees its text too few times to overfit."""
    return asked.apply(Regularization(dropout=0.0))


class Architecture(Spec):
    """The shape of a new model. The last four settings can also change a pretrained one."""

    size: options.Size = setting(scratch=True)
    """Number of layers and width. Default: tiny on a CPU, small on an accelerator."""
    arch: options.Arch = setting("modern", scratch=True)
    """modern is pre-norm, with RoPE and a gated MLP; bert is post-norm."""
    num_heads: int = setting(ge=1, scratch=True)
    """Number of attention heads. Default: width / 64; at least 8 with ALiBi."""
    mlp_features: int = setting(ge=1, le=2**20, scratch=True)
    """Hidden width of the MLP. Default: 2 × width; 4 × for bert."""
    tied_head: bool = setting(True, scratch=True)
    """Tie the output layer to the token embeddings."""
    positions: options.Positions = setting(scratch=True)
    """Position scheme. Default: rope; learned for bert."""
    position_layout: options.Layout = setting(scratch=True)
    """Where RoPE's or sinusoids' pairs lie. Default: halves; interleaved for sinusoids."""
    position_base: float = setting(10_000.0, gt=0, scratch=True)
    """Base of RoPE's or sinusoids' wavelengths."""
    position_scale: float = setting(1.0, gt=0, scratch=True)
    """Divisor of RoPE's or sinusoids' positions."""
    combine: options.Combine = setting(scratch=True)
    """How positions join tokens. Default: add; concat for sinusoids in modern."""
    scale_tokens: bool = setting(scratch=True)
    """Multiply token embeddings by √width. Default: only with sinusoids."""
    embedding_norm: options.Norm = setting(scratch=True)
    """The input layer's LayerNorm. Default: scale; on for bert."""
    segments: options.Segments = setting()
    """Segment embeddings. Default: off; on for bert; or the --from model's."""
    epsilon: float = setting(gt=0)
    """Epsilon of every LayerNorm. Default: 1e-5; 1e-12 for bert; or the --from model's."""
    embedding_dropout: float = setting(ge=0, lt=1)
    """Dropout rate of the input layer. Default: --dropout."""
    dropout_order: options.DropoutOrder = setting()
    """Where the input layer's dropout lies, relative to its LayerNorm. Default: after."""


def architecture(asked: Overrides, hardware: "Hardware") -> Architecture:
    """Starts from `EncoderConfig.preset`, which gives each `arch` its published layout."""
    size: options.Size = asked.get("size", "tiny" if hardware.on_cpu else "small")
    arch = asked.get("arch", Architecture.arch)
    positions = asked.get("positions", EncoderConfig.preset(arch, vocab_size=1).positions)
    preset = EncoderConfig.preset(arch, size, vocab_size=1, positions=positions)
    defaults = Architecture(
        size=size,
        # With fewer than 8 heads, no ALiBi slope is steep enough to single out a neighbour.
        num_heads=max(preset.num_heads, 8) if positions == "alibi" else preset.num_heads,
        mlp_features=preset.mlp_features,
        positions=positions,
        position_layout=preset.position_layout,
        combine="concat" if (arch, positions) == ("modern", "sinusoidal") else "add",
        scale_tokens=preset.scale_tokens,
        embedding_norm=preset.embedding_norm,
        segments=preset.segments,
        epsilon=preset.epsilon,
        embedding_dropout=regularization(asked).dropout,
        dropout_order=preset.dropout_order,
    )
    return asked.apply(defaults)


def _width_factor(shape: Architecture) -> float:
    """Wider layers need smaller initial embeddings and a lower learning rate."""
    return (128 / SIZES[shape.size][1]) ** 0.5


class Initialization(Spec):
    """The first weights of a new model."""

    init: options.TableInit = setting(scratch=True)
    """Initialisation of the token embeddings. Default: contexts; normal with --word-vectors."""
    init_stddev: float = setting(gt=0, scratch=True)
    """Standard deviation of the initial token embeddings.

    Default: 0.05 · √(128 / width) for contexts, else 0.02.
    """
    word_vectors: str = setting("", scratch=True)
    """GloVe, word2vec or fastText file to start from."""
    rescale_vectors: bool = setting(True, scratch=True)
    """Rescale word vectors to --init-stddev."""
    neighbour_init: bool = setting(True, scratch=True)
    """Initialise each attention head to attend to a nearby token."""


def initialization(asked: Overrides, shape: Architecture) -> Initialization:
    """Embeddings start from the corpus's own statistics, unless word vectors are given."""
    kind: options.TableInit = asked.get("init", "normal" if "word_vectors" in asked else "contexts")
    stddev = round(0.05 * _width_factor(shape), 4) if kind == "contexts" else 0.02
    return asked.apply(Initialization(init=kind, init_stddev=stddev))


class NewTokens(Spec):
    """The tokens that `adapt` adds."""

    new_tokens: int = setting(1000, ge=0)
    """Most tokens to learn from the corpus."""
    min_frequency: int = setting(5, ge=1)
    """Least count of a word to learn."""
    new_rows: options.NewRows = setting("shift")
    """A new embedding starts as its subwords' mean, with or without the whole-word shift."""


# The objective and the optimiser.


class Masking(Spec):
    """The masked-LM objective."""

    mask_rate: float = setting(gt=0, lt=1)
    """Share of the tokens to mask. Default: 0.15; 0.3 from scratch."""
    negatives: int = setting(ge=0, le=MOST_TOKENS)
    """Tokens to sample for the softmax, beside the masked ones; 0 for the full softmax.

    Default: 0; 1024 from scratch on a CPU.
    """
    whole_word: bool = setting(False)
    """Mask all subwords of a word together."""


def masking(asked: Overrides, hardware: "Hardware") -> Masking:
    """A pretrained model goes on with the objective that it knows."""
    if from_scratch(asked):
        return asked.apply(Masking(mask_rate=0.3, negatives=1024 if hardware.on_cpu else 0))
    return asked.apply(Masking(mask_rate=0.15, negatives=0))


class Supervision(Spec):
    """How `finetune` starts a new head, and what its examples count for."""

    pooling: options.Pooling = setting()
    """What a new head reads. But for ModernBERT, mean starts [CLS]'s last attention out even.

    Default: mean; cls for pairs and with --freeze, but for ModernBERT.
    """
    head_init: options.HeadInit = setting()
    """The dense layer of a new head. Default: identity; pretrained for pairs and with --freeze."""
    token_dropout: float = setting(ge=0, lt=1)
    """Share of the tokens to leave out of a text at each step.

    Default: 0.1 for classes and tags, but for pairs; else 0.
    """
    label_smoothing: float = setting(ge=0, lt=1)
    """Share of a label's probability to spread over all. Default: 0.1 past ten classes, else 0."""
    class_balance: float = setting(0.67, ge=0, le=1)
    """Weight a rare class up to this fraction of an even share of the loss; 0 for none."""


def supervision(asked: Overrides, model: EncoderConfig, *, pairs: bool) -> Supervision:
    """BERT's pretraining taught `[CLS]` and the pooler to compare two texts, not to sum one up.

    One of several labels often rests on a single word, and a number would be drawn towards the
    mean, so no token is dropped there.
    """
    one_class = model.outputs == Outputs()
    categorical = one_class or not model.has_pooled_head
    as_pretrained = pairs or "freeze" in asked
    defaults = Supervision(
        pooling="cls" if as_pretrained and not model.head_norm else "mean",
        head_init="pretrained" if as_pretrained or model.head_norm else "identity",
        token_dropout=0.1 if categorical and not pairs else 0.0,
        label_smoothing=0.1 if one_class and len(model.labels) > 10 else 0.0,
    )
    return asked.apply(defaults)


class Optimization(Spec):
    """The optimiser, at its peak learning rate."""

    optimizer: options.Optimizer = setting()
    """muon leaves embeddings and vectors to Adam. Default: adamw; muon from scratch."""
    muon_head: bool = setting()
    """Muon also takes the head's dense layer. Default: only from scratch."""
    learning_rate: float = setting(gt=0)
    """Peak learning rate.

    Default in train: 2e-3 · √(128 / width), half for bert above tiny; with --from, as in adapt.
    Default in adapt: 3e-5 at base, rising to 3e-4 at tiny.
    Default in finetune: 3e-5 at base; at tiny, from 3e-4 for two classes to 1e-3 for many.
    """
    head_rate: float = setting(gt=0, only="finetune")
    """Factor on the output layer's learning rate. Default: 10; 1 for pairs."""
    weight_decay: float = setting(0.01, ge=0)
    """Weight decay, never on norms and biases."""
    clip_norm: float = setting(1.0, ge=0)
    """Limit on the gradient's norm; 0 for none."""
    embedding_rate: float = setting(ge=0)
    """Factor on the token embeddings' learning rate.

    Default: 1; from scratch, 0.75 with --init contexts, else 3.
    """
    embedding_warmup: int = setting(ge=0, le=MOST_STEPS)
    """Steps for which the token embeddings' learning rate is lowered.

    Default: 100; 0 from scratch.
    """
    embedding_warmup_factor: float = setting(0.1, ge=0)
    """Factor on it during those steps."""
    embedding_clip_norm: float = setting(5.0, ge=0)
    """Limit on the norm of the token embeddings' gradient; 0 for none."""
    new_rows_rate: float = setting(3.0, gt=0, only="adapt")
    """Factor on the new tokens' learning rate."""
    layer_decay: float = setting(1.0, gt=0)
    """Factor on the learning rate for each layer below the head."""
    freeze: str = setting("")
    """Regular expression for the paths of weights to freeze."""


def _smallness(model: EncoderConfig) -> float:
    """Returns how many times a model's layers and width go into those of `base`: 36 at `tiny`."""
    return 12 * 768 / (model.num_layers * model.features)


def _pretrained_learning_rate(model: EncoderConfig) -> float:
    """A small model has to move further to learn many classes, or tags, than to tell two apart."""
    rate = 3e-5 * _smallness(model) ** (2 / 3)
    if model.labels:
        outputs = len(model.labels) if model.has_pooled_head else math.inf
        most = max(_smallness(model) ** (1 / 3), 1 if model.has_pooled_head else 2)
        rate *= min(math.sqrt(max(outputs / 2, 1)), most)
    return float(f"{rate:.1g}")


def optimization(
    asked: Overrides, hardware: "Hardware", model: EncoderConfig, data: DataSize
) -> Optimization:
    """Muon at a high learning rate for a new model, and a gentle AdamW for a pretrained one."""
    if from_scratch(asked):
        shape = architecture(asked, hardware)
        deep_post_norm = shape.arch == "bert" and shape.size != "tiny"
        defaults = Optimization(
            optimizer="muon",
            muon_head=True,
            head_rate=1.0,
            learning_rate=round((1e-3 if deep_post_norm else 2e-3) * _width_factor(shape), 5),
            # Informed embeddings should move slowly, and random ones fast.
            embedding_rate=0.75 if initialization(asked, shape).init == "contexts" else 3.0,
            embedding_warmup=0,
        )
        return asked.apply(defaults)
    defaults = Optimization(
        optimizer="adamw",
        muon_head=False,
        learning_rate=_pretrained_learning_rate(model),
        head_rate=10.0 if data.examples and not data.pairs else 1.0,
        embedding_rate=1.0,
        embedding_warmup=100,
    )
    return asked.apply(defaults)


# The batches, the length of the run and the devices.

_MOST_EPOCHS = 20


class Batching(Spec):
    """How much each update sees."""

    batch_size: int = setting(ge=1, le=2**20)
    """Packed sequences in each update, over all devices.

    Default: 2048 tokens on a CPU; up to 16384 on each accelerator.
    Default in finetune: enough for 32 examples, or for 16 long ones.
    """


def _epochs(asked: Overrides) -> int:
    """Returns the default number of epochs over a corpus."""
    if from_scratch(asked):
        return _MOST_EPOCHS
    return 5 if asked.command == "adapt" else 3


def _wanted_sequences(asked: Overrides, hardware: "Hardware", data: DataSize, length: int) -> int:
    """Returns the best batch size, which the devices may not be able to share.

    2,048 tokens keep a CPU busy, and 16,384 an accelerator. A batch that fills every accelerator
    would leave a small corpus only a few updates, so it shrinks until there are 2,000.
    """
    if data.examples:
        examples = 16 if data.tokens > 128 * data.examples else 32
        return max(round(examples * data.sequences / data.examples), 1)
    tokens = 2048
    if not hardware.on_cpu:
        for_enough_steps = 2 ** math.floor(math.log2(_epochs(asked) * data.tokens / 2000))
        tokens = min(max(for_enough_steps, tokens), len(hardware.devices) * 16_384)
    return max(tokens // length, 1)


def batching(asked: Overrides, hardware: "Hardware", data: DataSize, length: int) -> Batching:
    """Rounds up to a batch size that the devices and the micro-batches share evenly."""
    unit = len(hardware.devices) * asked.get("micro_batches", 1)
    batch_size = math.ceil(_wanted_sequences(asked, hardware, data, length) / unit) * unit
    return asked.apply(Batching(batch_size=batch_size))


class Budget(Spec):
    """A run ends after `steps`, or sooner if `minutes` is not 0 and fewer steps fill it."""

    steps: int = setting(ge=0, le=MOST_STEPS, scope="free")
    """Updates to make.

    Default in train: 20 epochs, or 3 with --from; at most 10 minutes.
    Default in adapt: 5 epochs, at most 10 minutes; 0 only adds the tokens.
    Default in finetune: 2 to 30 epochs; more for few examples, many classes and a small model.
    """
    minutes: float = setting(gt=0, le=10**6, scope="free")
    """Time to train for, in place of --steps. Default: see --steps."""
    epochs: float = setting(gt=0, scope="free", only="finetune")
    """Epochs, in place of --steps. Default: see --steps."""

    def limits(self) -> dict[str, float]:
        """Returns the limits that are set. The run ends at the first that it reaches."""
        limits = {} if self.steps == MOST_STEPS else {"steps": self.steps, "epochs": self.epochs}
        return limits | {"minutes": self.minutes} if self.minutes else limits


def _finetuning_epochs(data: DataSize, model: EncoderConfig) -> float:
    """The examples to be seen grow with the classes, and a larger model learns from fewer.

    Long texts teach more each, so past three epochs a run ends at four million tokens.
    """
    examples = 3600 * _smallness(model) ** (1 / 3) * math.sqrt(max(len(model.labels), 2))
    epochs = min(examples / data.examples, 4e6 / max(data.tokens, 1), 30)
    return max(epochs, 3 if data.examples < 30_000 else 2)


def budget(
    asked: Overrides,
    hardware: "Hardware",
    data: DataSize,
    model: EncoderConfig,
    length: int,
    batch_size: int,
) -> Budget:
    """Where many accelerators force a batch above the wanted size, further epochs make up."""
    per_epoch = data.sequences / batch_size
    minutes = 0.0
    if "steps" in asked:
        steps = asked.get("steps", 0)
    elif "epochs" in asked:
        steps = math.ceil(asked.get("epochs", 0.0) * per_epoch)
    elif "minutes" in asked:
        steps, minutes = MOST_STEPS, asked.get("minutes", 0.0)
    elif data.examples:
        steps = math.ceil(_finetuning_epochs(data, model) * per_epoch)
    else:
        epochs: float = _epochs(asked)
        if not hardware.on_cpu and "batch_size" not in asked:
            wanted = _wanted_sequences(asked, hardware, data, length)
            epochs = min(epochs * batch_size / wanted, _MOST_EPOCHS)
        steps, minutes = math.ceil(epochs * data.sequences / batch_size), 10.0
    return Budget(steps=steps, minutes=minutes, epochs=steps / per_epoch)


class Schedule(Spec):
    """What happens at which step."""

    warmup_steps: int = setting(ge=0, le=MOST_STEPS)
    """Steps over which the learning rate rises. Default: 5% of the steps."""
    decay_steps: int
    new_rows_steps: int = setting(ge=0, le=MOST_STEPS, only="adapt")
    """First steps, in which only the new tokens' embeddings are trained.

    Default: a fifth of the steps, up to 100.
    """
    eval_every: int = setting(ge=1, scope="free")
    """Steps between evaluations.

    Default: a tenth of the steps.
    Default in finetune: a sixth of the steps.
    """
    save_every: int = setting(0, ge=0, scope="free")
    """Steps between checkpoints; 0 for every two minutes."""
    log_every: int = setting(10, ge=1, scope="free")
    """Steps between lines of metrics.jsonl."""
    report: bool = setting(True, scope="free")
    """Write report.html at the end."""


def schedule(asked: Overrides, steps: int, *, has_new_tokens: bool) -> Schedule:
    """Fine-tuning lowers its learning rate almost from the start."""
    decay_share, evaluations = (0.9, 6) if asked.command == "finetune" else (0.4, 10)
    defaults = Schedule(
        warmup_steps=round(0.05 * steps),
        decay_steps=round(decay_share * steps),
        new_rows_steps=min(100, steps // 5) if has_new_tokens else 0,
        eval_every=math.ceil(steps / evaluations),
    )
    return asked.apply(defaults)


class Placement(Spec):
    """How a step is laid out on the devices. `devices.fitted` tries the last three there."""

    precision: options.Precision = setting(scope="free")
    """Precision of matrix multiplications.

    Default: bfloat16 where the hardware has it, else float32.
    """
    mesh: str = setting(scope="local")
    """Sizes of the mesh axes data, fsdp and vocab, as in data=2,fsdp=2.

    Default: data, and as much fsdp or vocab as memory needs.
    """
    micro_batches: int = setting(ge=1, scope="free")
    """Gradient accumulation steps that a batch is split into. Default: as few as fit in memory."""
    remat: bool = setting(scope="free")
    """Recompute layers in the backward pass. Default: only if memory needs it."""
    attention: options.Kernel = setting("auto", scope="local")
    """Attention kernel. auto is cudnn on a GPU and splash on a TPU where they apply."""


def placement(asked: Overrides, hardware: "Hardware", parameters: int, by_token: int) -> Placement:
    """Shards the state just enough for it to take a quarter of a device, at 16 bytes a parameter.

    Where the `by_token` parameters, those with an entry for each token, are most of the model, they
    are sharded first: that spares gathering them.
    """
    devices = len(hardware.devices)
    room = hardware.memory / 4 / 16
    enough = (n for n in range(1, devices + 1) if devices % n == 0 and parameters / n <= room)
    ways = next(enough, devices)
    by_vocabulary = by_token > parameters / 2 and parameters - by_token + by_token / ways <= room
    mesh = f"data={devices // ways},{'vocab' if by_vocabulary else 'fsdp'}={ways}"
    defaults = Placement(precision=hardware.precision, mesh=mesh, micro_batches=1, remat=False)
    return asked.apply(defaults)


_OWN: dict[Command, tuple[type[Spec], ...]] = {
    "train": (StartingPoint, Architecture, Initialization, CorpusInputs, Masking),
    "adapt": (NewTokens, CorpusInputs, Masking),
    "finetune": (Prediction, LabelledInputs, Supervision),
}
_TRAINING = (PositionExtension, Regularization, Optimization, Schedule, Placement, Inputs, Launch)


def declared(command: Command) -> dict[str, Setting]:
    """Returns a command's settings by name, in the order of its `--help`."""
    specs: list[type[Spec]] = [Budget, Batching, SequenceLength, *_OWN[command], *_TRAINING]
    return {
        name: declaration
        for spec in specs
        for name, declaration in spec.declared().items()
        if declaration.only in (None, command)
    }
