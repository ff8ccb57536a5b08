"""Multi-head attention: the module, its cache, and the kernels under it."""
