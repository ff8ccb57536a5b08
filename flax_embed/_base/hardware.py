"""What this machine is good at, and process-wide settings that a program may opt into."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from flax_embed._base.allocation import host_memory
from flax_embed._base.allocator import keep_freed_memory
from flax_embed._base.caches import ChecksummedCache, NoCacheError, cache_folder
from flax_embed._base.options import Precision

# cuBLAS adds a bias or the residual stream during a matrix multiplication, which XLA's own kernels
# cannot. And multiplications that XLA merged would need another kernel to split them again.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}


@dataclasses.dataclass(frozen=True)
class Hardware:
    """All that a run's defaults depend on. It need not describe this machine.

    Attributes:
      devices: Those of all processes.
      platform: "cpu", "gpu" or "tpu".
      precision: The fastest.
      memory: The bytes of the smallest device.
    """

    devices: Sequence[Any]
    platform: str
    precision: Precision
    memory: int

    @property
    def on_cpu(self) -> bool:
        """Whether there is no accelerator."""
        return self.platform == "cpu"


def fastest_precision(device: Any = None) -> Precision:
    """Returns the precision in which a device multiplies matrices fastest.

    That is bfloat16 on TPUs, on NVIDIA GPUs from Ampere on, and on CPUs with AVX-512 BF16.
    Elsewhere bfloat16 is emulated, and float32 is faster.

    Args:
      device: A JAX device. Default: the first.

    Returns:
      "bfloat16" or "float32".

    Example:
      >>> from types import SimpleNamespace
      >>> fastest_precision(SimpleNamespace(platform="gpu", compute_capability="7.0"))  # A V100.
      'float32'
    """
    device = device or jax.devices()[0]
    if device.platform == "cpu":
        description = Path("/proc/cpuinfo")
        native = description.exists() and "avx512_bf16" in description.read_text()
    else:
        capability = str(getattr(device, "compute_capability", ""))
        native = not capability.startswith(("5.", "6.", "7."))  # NVIDIA before Ampere.
    return "bfloat16" if native else "float32"


def device_memory() -> int:
    """Returns the bytes that one device has. CPU devices share their host's memory."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit or host_memory() // jax.local_device_count()


def compiler_options(device: Any) -> dict[str, Any] | None:
    """Returns what `jax.jit` should tell XLA, to compile an encoder for this device."""
    return _GPU_OPTIONS if device.platform == "gpu" else None


def tune_process() -> None:
    """Keeps freed memory for reuse and compiled programs on disk, for the whole process.

    It also turns off JAX's asynchronous dispatch on the CPU. A compilation cache that you have
    set is left alone. The command line calls this; importing the library never does.

    Example:
      Call it before JAX computes anything::

        fe.tune_process()
        fe.train("corpus.txt", "run")
    """
    keep_freed_memory()
    # Only the main thread's heap can keep a buffer as large as a step's, so the step runs there.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Several processes go without the cache; `training.hosts.join` says why.
    cached = jax.config.values["jax_compilation_cache_dir"] is not None
    if not cached and not jax.distributed.is_initialized():
        with suppress(NoCacheError):  # It only saves time.
            _cache_programs(str(cache_folder("compiled")))


def _cache_programs(folder: str) -> None:
    open_cache = compilation_cache.get_file_cache

    def open_checksummed(path: str) -> Any:
        opened = open_cache(path)
        return (ChecksummedCache(opened[0]), path) if opened and path == folder else opened

    # JAX has no public way to supply a cache, or to drop an entry that it cannot read.
    compilation_cache.get_file_cache = open_checksummed
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # XLA would keep a GPU's autotuning results there too, in files that no checksum covers.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
