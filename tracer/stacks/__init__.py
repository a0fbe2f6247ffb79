"""Turns a copied stack into named frames."""
