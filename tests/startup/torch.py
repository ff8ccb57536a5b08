"""Hides PyTorch from the processes that `support.launch` starts: the package must not need it."""

raise ModuleNotFoundError("No module named 'torch'", name="torch")
