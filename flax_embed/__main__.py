"""`python -m flax_embed`."""

from flax_embed.cli import main

if __name__ == "__main__":
    main()
