"""Runs first in each process that `support.launch` starts."""

import atexit
import gc

# Collecting while JAX is imported, and again on the way out, finds nothing and takes a second.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
