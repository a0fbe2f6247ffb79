"""Opens a trace. Everything in the file is checked, and what is unsound is left out with a warning.

Opening verifies each checksum and reads all but the events, which are streamed.
"""

from __future__ import annotations

import errno
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ..base.errors import TraceFileError
from . import chunks, columns, loader
from .chunks import Malformed, Parts, TooLarge
from .events import EVENT
from .preamble import check_preamble
from .recording import Recording, Table

if TYPE_CHECKING:
    from _typeshed import StrPath

_COPY_AGAIN = "Copy it again from where it was recorded, or record again."


class TraceFile(Recording):
    """A trace on disk. It holds the file open, so a flight recorder may replace the path meanwhile."""

    def __init__(self, path: str, contents: loader.Contents) -> None:
        super().__init__(contents.header)
        self.path = path
        self._fd = contents.fd
        self._batches = loader.load(contents, self)

    def events(self) -> Iterator[Table]:
        yield from self._events  # those retained over a cut, which are few
        for batch in self._batches:
            events = np.empty(sum(rows for _, rows in batch), EVENT)
            start = 0
            with _reading(self.path):
                for chunk, rows in batch:
                    parts = Parts(chunks.load(self._fd, chunk))
                    columns.read_events(
                        parts, columns.read_summary(parts.summary()), events[start : start + rows]
                    )
                    start += rows
            yield events


def open_trace(path: StrPath) -> TraceFile:
    """Opens a trace, or raises TraceFileError. Damage that can be skipped is listed in its `warnings`."""
    path = os.fspath(path)
    if "\0" in path:
        raise TraceFileError(f"{path!r} is not a path.", "Check the path.")
    with _reading(path):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)  # a FIFO must not hang the open
        try:
            trace = TraceFile(path, loader.scan(fd, check_preamble(path, fd)))
        except BaseException:
            os.close(fd)
            raise
    weakref.finalize(trace, os.close, fd)
    return trace


def open_traces(paths: Iterable[StrPath]) -> list[TraceFile]:
    """Opens several traces. A file that is named twice, as by two globs, counts once."""
    found: dict[tuple[int, int], TraceFile] = {}
    for trace in map(open_trace, paths):
        status = os.fstat(trace._fd)
        found.setdefault((status.st_dev, status.st_ino), trace)
    return list(found.values())


@contextmanager
def _reading(path: str) -> Iterator[None]:
    """Turns each way in which reading this path can fail into a TraceFileError with a remedy."""
    try:
        yield
    except PermissionError:
        remedy = "A trace is private to whoever recorded it. Ask them for a copy, or use sudo."
        raise TraceFileError(f"Can't read {path}: permission denied.", remedy) from None
    except OSError as error:
        crowded = error.errno == errno.EMFILE
        remedy = "Each trace stays open: raise the limit with ulimit -n." if crowded else "Check the path."
        raise TraceFileError(f"Can't read {path}: {error.strerror}.", remedy) from None
    except Malformed as error:
        raise TraceFileError(f"{path} is damaged: {error}.", _COPY_AGAIN) from None
    except TooLarge as error:
        remedy = "If it is a real trace, record a shorter one, or use --keep-last."
        raise TraceFileError(f"{path} is beyond the limits of a trace: {error}.", remedy) from None
    except MemoryError:
        raise TraceFileError(f"{path} doesn't fit in memory.", "Open it on a larger machine.") from None
