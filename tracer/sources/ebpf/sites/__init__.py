"""Where to put uprobes, found by reading the binaries."""
