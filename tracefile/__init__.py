"""The records of a trace, and its file."""
