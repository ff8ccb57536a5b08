"""Every setting of a run, once: each field is a keyword, a flag and a TOML key.

None means that the run decides, and writes its choice to run.toml.
"""

import dataclasses
import math
import os
import tomllib
import typing
from pathlib import Path
from typing import Any, Literal, Self

from flax_embed._base import options
from flax_embed._base.errors import InputError, check_choice, suggestion
from flax_embed._base.files import read_lines
from flax_embed._base.storage import PathLike
from flax_embed.jobs.derived import BUDGETS, asked_settings

MOST_STEPS = 20_000_000


def setting(
    description: str,
    default: Any = None,
    *,
    least: float | None = None,
    most: float | None = None,
    above: float | None = None,
    below: float | None = None,
    free: bool = False,
    scratch: bool = False,
    local: bool = False,
) -> Any:
    """Declares a setting.

    A `free` one may change on resuming, and a `scratch` one shapes a new model. A `local` one
    belongs to the devices at hand, so run.toml leaves it out.
    """
    limits = {"least": least, "most": most, "above": above, "below": below}
    kinds = {"free": free or local, "scratch": scratch, "local": local}
    metadata = {"help": description, "limits": limits, **kinds}
    return dataclasses.field(default=default, metadata=metadata)


def value_type(field: dataclasses.Field[Any]) -> Any:
    """Returns a setting's type, without its None."""
    if typing.get_origin(field.type) is Literal:
        return field.type
    return (typing.get_args(field.type) or [field.type])[0]


def _plain(value: Any) -> Any:
    """Returns a path as a string, and a NumPy or JAX scalar as Python's."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _check(field: dataclasses.Field[Any], value: Any) -> None:
    kind, shown = value_type(field), f"`{field.name}={value!r}`"
    if typing.get_origin(kind) is Literal:
        check_choice(field.name, value, kind)
    elif type(value) is not kind and not (kind is float and type(value) is int):
        raise InputError(f"{shown} must be of type {kind.__name__}.")
    elif kind is float and not math.isfinite(value):
        raise InputError(f"{shown} must be finite.")
    least, most, above, below = field.metadata["limits"].values()
    if least is not None and value < least:
        raise InputError(f"{shown} must be at least {least}.")
    if most is not None and value > most:
        raise InputError(f"{shown} must be at most {most:,}.")
    if above is not None and value <= above:
        raise InputError(f"{shown} must be above {above}.")
    if below is not None and value >= below:
        raise InputError(f"{shown} must be below {below}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What every kind of training shares."""

    steps: int | None = setting("Updates to make.", least=1, most=MOST_STEPS, free=True)
    minutes: float | None = setting(
        "Time to spend on updates, in place of --steps.", above=0, most=10**6, free=True
    )
    batch_size: int | None = setting(
        "Packed rows in each update, over all devices.", least=1, most=2**20
    )
    max_length: int | None = setting("Tokens in a row.", least=3, most=2**17)
    extend: options.Lengthening | None = setting(
        "How to lengthen a trained model; else a table is interpolated, and other schemes run on."
    )
    precision: options.Precision | None = setting("Of matrix products; by hardware.", free=True)
    seed: int = setting("Of weights, order, masks and dropout.", 0, least=0, below=2**31)
    dropout: float | None = setting("Dropout rate throughout, the head included.", least=0, below=1)

    optimizer: options.Optimizer | None = setting("Muon leaves tables and vectors to Adam.")
    muon_head: bool | None = setting("Muon also takes the head's dense layer.")
    learning_rate: float | None = setting("Peak rate.", above=0)
    warmup_steps: int | None = setting("Steps over which the rate rises.", least=0, most=MOST_STEPS)
    weight_decay: float = setting("Never on norms and biases.", 0.01, least=0)
    clip_norm: float = setting("Limit on the gradient's norm; 0 for none.", 1.0, least=0)
    embedding_rate: float | None = setting("The token table's factor on the rate.", least=0)
    embedding_warmup: int | None = setting(
        "Steps with the token table slowed.", least=0, most=MOST_STEPS
    )
    embedding_warmup_factor: float = setting("By how much it is slowed.", 0.1, least=0)
    embedding_clip_norm: float = setting(
        "Limit for the token table alone; 0 for none.", 5.0, least=0
    )
    layer_decay: float = setting("Factor on the rate for each layer below the head.", 1.0, above=0)
    freeze: str | None = setting("Regular expression for the paths of weights to keep.")

    save_every: int | None = setting(
        "Steps between checkpoints; else 2 minutes.", least=1, free=True
    )
    eval_every: int | None = setting("Steps between held-out scores.", least=1, free=True)
    log_every: int = setting("Steps between lines of metrics.jsonl.", 10, least=1, free=True)
    report: bool = setting("Write report.html at the end.", True, free=True)

    mesh: str | None = setting("Sizes of data, fsdp and vocab, as data=2,fsdp=2.", local=True)
    micro_batches: int | None = setting("Passes that a batch is split into.", least=1, free=True)
    remat: bool | None = setting("Recompute layers in the backward pass.", free=True)
    attention: options.Kernel = setting(
        "auto is cudnn on a GPU and splash on a TPU, where they apply; else plain.",
        "auto",
        local=True,
    )
    distributed: bool = setting("Join the other hosts on Cloud TPU or Slurm.", False, local=True)
    coordinator: str | None = setting("Elsewhere: HOST:PORT of process 0.", local=True)
    processes: int | None = setting("With --coordinator: how many there are.", least=1, local=True)
    process_id: int | None = setting("With --coordinator: which this is.", least=0, local=True)

    revision: str | None = setting("Branch, tag or commit of a Hugging Face model.", free=True)
    encoding: str = setting("Of files that have no byte-order mark.", "utf-8", free=True)
    text_column: str | None = setting("The column or JSON key that holds the text.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _plain(getattr(self, field.name))
            object.__setattr__(self, field.name, value)
            if value is not None or field.default is not None:
                _check(field, value)
        if not self.coordinator and (self.processes or self.process_id is not None):
            raise InputError("`processes` and `process_id` need a `coordinator`.")

    @classmethod
    def create(cls, config: PathLike | None = None, **given: Any) -> Self:
        """Combines a TOML file with keywords that override it.

        Of a run's run.toml it takes what was asked for, so that the rest is derived again.
        """
        given = {name: value for name, value in given.items() if value is not None}
        values = {} if config is None else asked_settings(read_toml(Path(config)))
        if given.keys() & BUDGETS:
            values = {name: value for name, value in values.items() if name not in BUDGETS}
        values |= given
        known = [field.name for field in dataclasses.fields(cls)]
        for name in values:
            if name not in known:
                raise InputError(f"`{name}` is not a setting.{suggestion(name, known)}")
        if len(budgets := [name for name in BUDGETS if name in values]) > 1:
            raise InputError(f"Give `{budgets[0]}` or `{budgets[1]}`, not both.")
        return cls(**values)

    def decide(self, **choices: Any) -> Self:
        """Fills in those of `choices` that are still undecided."""
        open_choices = {
            name: value for name, value in choices.items() if getattr(self, name) is None
        }
        return dataclasses.replace(self, **open_choices)

    def decided(self) -> dict[str, Any]:
        """Returns the settings that have a value."""
        return {
            name: value for name, value in dataclasses.asdict(self).items() if value is not None
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedLMSettings(RunSettings):
    """What all masked-LM training shares."""

    documents: options.Documents = setting("What a document is in a text file.", "auto")
    mask_rate: float | None = setting("Share of tokens to hide.", above=0, below=1)
    negatives: int | None = setting(
        "Tokens sampled for the softmax, beside the targets; 0 for all.",
        least=0,
        most=options.MOST_TOKENS,
    )
    whole_word: bool = setting("Hide all pieces of a word together.", False)
    terms: str | None = setting("A file of terms, each to become one token.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings(MaskedLMSettings):
    """The settings of `train`."""

    from_model: str | None = setting("A model to go on training: a folder or a Hugging Face name.")
    size: options.Size | None = setting("tiny on a CPU, small on an accelerator.", scratch=True)
    arch: options.Arch | None = setting(
        "modern is pre-norm with RoPE and a gated MLP.", scratch=True
    )
    tokenizer: str | None = setting("A folder or name; else one is learned.", scratch=True)
    vocab_size: int | None = setting(
        "Of the learned tokenizer.", least=1, most=options.MOST_TOKENS, scratch=True
    )
    cased: bool | None = setting("The learned tokenizer keeps upper case.", scratch=True)

    num_heads: int | None = setting(
        "Else 64 wide each, and at least 8 with ALiBi.", least=1, scratch=True
    )
    mlp_features: int | None = setting("Inner width of the MLP.", least=1, most=2**20, scratch=True)
    tied_head: bool | None = setting("The head shares the token table.", scratch=True)
    positions: options.Positions | None = setting("The position scheme.", scratch=True)
    position_layout: options.Layout | None = setting("Of RoPE's or sinusoids' pairs.", scratch=True)
    position_base: float | None = setting(
        "Of RoPE's or sinusoids' wavelengths.", above=0, scratch=True
    )
    position_scale: float | None = setting(
        "Divides RoPE's or sinusoids' positions.", above=0, scratch=True
    )
    combine: options.Combine | None = setting("How positions join tokens.", scratch=True)
    scale_tokens: bool | None = setting("Multiply token vectors by √width.", scratch=True)
    embedding_norm: options.Norm | None = setting("The input layer's LayerNorm.", scratch=True)
    segments: options.Segments | None = setting("The segment table.")
    epsilon: float | None = setting("Of every LayerNorm.", above=0)
    embedding_dropout: float | None = setting(
        "Of the input layer; else --dropout.", least=0, below=1
    )
    dropout_order: options.DropoutOrder | None = setting("Relative to the input layer's norm.")

    init: options.TableInit | None = setting("How the token table starts.", scratch=True)
    init_stddev: float | None = setting("Its spread.", above=0, scratch=True)
    word_vectors: str | None = setting(
        "A GloVe, word2vec or fastText file to start from.", scratch=True
    )
    rescale_vectors: bool | None = setting("Bring word vectors to --init-stddev.", scratch=True)
    neighbour_init: bool | None = setting("Start each head on a nearby token.", scratch=True)
    push_from_centre: float = setting(
        "Push the commonest tenth of the rows outward by this.", 0.0, least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        fixed = [
            f.name for f in dataclasses.fields(self) if f.metadata["scratch"] and self.from_model
        ]
        if clash := [name for name in fixed if getattr(self, name) is not None]:
            raise InputError(
                f"`{clash[0]}` is fixed by the model that `from_model` names. Leave one out."
            )
        if self.tokenizer and (self.vocab_size or self.cased is not None):
            raise InputError("`vocab_size` and `cased` are fixed by `tokenizer`. Leave one out.")
        if self.extend and not self.from_model:
            raise InputError("`extend` needs a trained model: add `from_model`.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinetuneSettings(RunSettings):
    """The settings of `finetune`."""

    epochs: float | None = setting("Passes over the data, in place of --steps.", above=0, free=True)
    task: options.LabelledTask | None = setting("By default it follows from the file.")
    pair_column: str | None = setting("The column that holds a pair's second text.")
    label_column: str | None = setting("The column that holds the label.")
    long: options.LongText = setting("What to do with texts past --max-length.", "windows")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptSettings(MaskedLMSettings):
    """The settings of `adapt`."""

    steps: int | None = setting(
        "Updates to make; 0 only extends.", least=0, most=MOST_STEPS, free=True
    )
    new_tokens: int = setting("Most tokens to learn from the corpus.", 1000, least=0)
    min_frequency: int = setting("Least count of a word to learn.", 5, least=1)
    new_rows: options.NewRows = setting(
        "Pieces' mean, with or without the whole-word shift.", "shift"
    )
    new_rows_steps: int | None = setting(
        "First steps, in which only new rows move.", least=0, most=MOST_STEPS
    )
    new_rows_rate: float = setting("New rows' factor on the rate.", 3.0, above=0)


def read_toml(path: Path) -> dict[str, Any]:
    """Returns the contents of a TOML file."""
    try:
        return tomllib.loads("\n".join(read_lines(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
