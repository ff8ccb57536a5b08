"""Self-attention over packed sequences, and its kernels."""
