"""One configuration, one encoder, its heads and their losses."""
