"""Sums the timeline into totals and blame."""
