"""Imports the two libraries that would do harm as they load, in a command that may run as root."""

from __future__ import annotations

import os

from .working_folder import working_in


def import_numpy() -> None:
    """Imports numpy without the spinning thread that OpenBLAS would start for each core."""
    name = "OPENBLAS_NUM_THREADS"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        import numpy  # noqa: F401
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before


def import_matplotlib() -> None:
    """Imports matplotlib without the working folder's matplotlibrc, which could make it run programs."""
    with working_in("/"):
        import matplotlib
    matplotlib.rcdefaults()
