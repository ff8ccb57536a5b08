"""A tokenizer and an encoder together, ready for text."""
