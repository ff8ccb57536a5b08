"""For each command, from an open run and its inputs to a `Setup`."""
