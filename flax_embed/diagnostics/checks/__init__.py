"""Each check is a generator of findings."""
