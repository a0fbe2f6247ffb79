"""These tests build and start the same native program as those of binary/."""

from tests.binary.conftest import build, fresh_budget, start

__all__ = ["build", "fresh_budget", "start"]
