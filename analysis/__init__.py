"""Timelines, blame, findings, and the ways to show them."""
