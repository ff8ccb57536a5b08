"""All that exists only so that runs of format 2 resume as they began."""
