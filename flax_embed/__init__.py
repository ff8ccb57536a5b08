"""The input layer of a Transformer in JAX and Flax, and everything needed to train it.

Names load on first use, so that importing the package does not start JAX.
"""

from typing import TYPE_CHECKING

import lazy_loader

if not TYPE_CHECKING:  # The names are listed once, in `__init__.pyi`, for tools and for this.
    __getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
