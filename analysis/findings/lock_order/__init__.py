"""The lock order."""
