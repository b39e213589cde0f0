"""Where steps come from."""
