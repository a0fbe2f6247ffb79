"""Keeps libraries from reading the working folder, where another user may have put files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def working_in(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Unlike contextlib.chdir, it finds its way back to a folder that has been deleted or renamed."""
    back = os.open(".", os.O_PATH)
    try:
        os.chdir(folder)
        yield
    finally:
        os.fchdir(back)
        os.close(back)
