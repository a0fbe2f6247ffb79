"""Keeps libraries from reading the working folder, where another user may have put files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .linux import O_PATH


@contextmanager
def working_in(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Changes the working folder for a block. Unlike contextlib.chdir, it can return to a deleted one."""
    back = os.open(".", O_PATH)
    try:
        os.chdir(folder)
        yield
    finally:
        os.fchdir(back)
        os.close(back)
