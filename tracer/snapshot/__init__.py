"""Snapshots: what every thread of a process is doing, read from /proc while the process runs on."""

from .take import Draft, Taken, Target, take_snapshot

__all__ = ["Draft", "Taken", "Target", "take_snapshot"]
