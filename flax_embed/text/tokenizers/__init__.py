"""Loads, learns and extends tokenizers."""
