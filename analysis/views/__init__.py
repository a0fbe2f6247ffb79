"""The ways to show a report."""
