"""From cached token ids to packed, masked batches: NumPy arrays in and out."""
