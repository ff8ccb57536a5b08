"""The step, the loop and checkpoints, for any objective."""
