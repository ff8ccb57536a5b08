"""Files, documents and tokenizers. Nothing here knows of JAX."""
