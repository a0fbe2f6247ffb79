"""Reads a process: its threads, memory, mappings and files."""
