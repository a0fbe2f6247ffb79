"""Opens the file of a plot or an export, which may replace an earlier one but never a trace."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from ...base.errors import TraceFileError
from ...base.output import writing
from ...base.transaction import Transaction
from ...tracefile.chunks import MAGIC


def write_view(path: Path, pieces: Iterable[bytes]) -> None:
    """Writes a view that is one file. A failure leaves the path as it was."""
    with Transaction() as files, create_view(files, path) as file:
        for piece in pieces:
            file.write(piece)


def create_view(files: Transaction, path: Path) -> AbstractContextManager[BinaryIO]:
    """Opens one file of a view for writing, unless that would replace a trace."""
    # A file that can't be read may be someone else's trace, so that is an error too.
    with writing(path):
        if path.is_file():
            with path.open("rb") as old:
                if old.read(len(MAGIC)) == MAGIC:
                    raise TraceFileError(f"{path} is a trace, and would be lost.", "Choose another path.")
    return files.create(path, overwrite=True)
