"""CPython's structures, version by version."""
