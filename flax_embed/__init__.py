"""The input layer of a Transformer in JAX and Flax, and everything needed to train it."""
