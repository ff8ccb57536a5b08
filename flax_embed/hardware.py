"""What this machine is good at, and process-wide settings that a program may opt into."""

from pathlib import Path

import jax

from flax_embed.allocator import keep_freed_memory
from flax_embed.options import Precision
from flax_embed.storage import cache_folder


def fastest_precision() -> Precision:
    """Returns bfloat16 where the device multiplies it natively; emulated, it is the slower."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        description = Path("/proc/cpuinfo")
        native = description.exists() and "avx512_bf16" in description.read_text()
    else:
        capability = str(getattr(device, "compute_capability", ""))
        native = not capability.startswith(("5.", "6.", "7."))  # NVIDIA before Ampere.
    return "bfloat16" if native else "float32"


def tokens_per_batch() -> int:
    """Returns how many tokens at once keep one device busy."""
    return 2048 if jax.default_backend() == "cpu" else 16_384


def tune_process() -> None:
    """Keeps freed memory for reuse and compiled programs on disk, for the whole process.

    The command line calls this; importing the library never does. Call it before JAX computes.
    """
    keep_freed_memory()
    # Only the main thread's heap can keep a buffer as large as a step's, so the step runs there.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
