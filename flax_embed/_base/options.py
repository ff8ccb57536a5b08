"""The named choices that layers, model configurations and run settings share.

They stand apart from the code that uses them so that `--help` can list them without loading JAX.
"""

from typing import Literal

Positions = Literal["learned", "sinusoidal", "rope", "alibi", "none"]
# Where the members of a pair of columns sit: at `2i` and `2i + 1`, or `i` and `i + features / 2`.
Layout = Literal["interleaved", "halves"]
Extension = Literal["interpolate", "tile", "hierarchical"]
# Positions that are computed, not looked up, can also be extrapolated, and RoPE's scaled by YaRN.
Lengthening = Literal[Extension, "extrapolate", "yarn"]
Combine = Literal["add", "concat"]
Segments = Literal["on", "frozen", "zeroed", "off"]
Norm = Literal["on", "scale", "plain", "rms", "off"]
DropoutOrder = Literal["after", "before"]

Arch = Literal["modern", "bert"]
Size = Literal["tiny", "mini", "small", "base", "large"]
Precision = Literal["float32", "bfloat16"]
Kernel = Literal["auto", "plain", "cudnn", "splash"]
Optimizer = Literal["adamw", "muon"]
Documents = Literal["auto", "line", "block", "file"]
Pooling = Literal["mean", "cls"]
HeadInit = Literal["identity", "pretrained"]
LongText = Literal["windows", "truncate"]
TableInit = Literal["contexts", "normal", "truncated", "xavier", "frequency", "inverse_sqrt"]
LabelledTask = Literal["classification", "multi_label", "regression", "tagging"]
Language = Literal["english", "chinese"]
TokenizerKind = Literal["wordpiece", "bpe"]
NewRows = Literal["shift", "mean"]

MOST_TOKENS = 2**21  # In a vocabulary that we learn.
