"""Model folders in the Hugging Face format."""
