"""The folder in which `watch` keeps its flight recording and the traces that it saves."""

from __future__ import annotations

import fcntl
import itertools
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from ..base import output
from ..base.errors import TraceFileError
from ..base.paths import look_up, walk

_FLIGHT = "flight.gilscope"
_SAVED = re.compile(r"\d{8}T\d{6}Z(\.\d+)?-(?P<reason>[\w-]+)\.gilscope")  # No other file is ever removed.


class Folder:
    """Only one `watch` at a time can have a folder. Close it afterwards."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self.path, self.flight = path, path / _FLIGHT
        self._limit_bytes = limit_bytes
        self._fd = _make_and_lock(path)
        self._keep_earlier_flight()

    def is_gone(self) -> bool:
        """Returns whether the folder has been removed, or its path leads to another."""
        with suppress(OSError):
            return not os.path.samestat(self.path.stat(), os.fstat(self._fd))
        return True

    def make_again(self) -> None:
        old, self._fd = self._fd, _make_and_lock(self.path)
        os.close(old)
        self._keep_earlier_flight()

    def _keep_earlier_flight(self) -> None:
        with output.writing(self.flight), suppress(FileNotFoundError):  # It may show why the last one ended.
            left_at = os.stat(_FLIGHT, dir_fd=self._fd, follow_symlinks=False).st_mtime
            os.rename(
                _FLIGHT, self.new_path("flight", left_at).name, src_dir_fd=self._fd, dst_dir_fd=self._fd
            )

    def close(self) -> None:
        os.close(self._fd)

    def new_path(self, reason: str, when: float | None = None) -> Path:
        """Returns a name that says when a trace was saved, and why."""
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(when))
        paths = (self.path / f"{stamp}{f'.{n}' if n else ''}-{reason}.gilscope" for n in itertools.count())
        return next(path for path in paths if not os.path.lexists(path))

    def saved_for(self, reason: str) -> Path | None:
        return next((self.path / name for name, why, _ in self._saved() if why == reason), None)

    def make_room(self) -> list[Path]:
        """Removes traces until the folder is within its limit, and returns them. The newest always stays.

        The oldest go first, but those of findings only after all the others, since each is saved only once.
        """
        saved = self._saved()
        excess = sum(status.st_size for _, _, status in saved) + self._flight_bytes() - self._limit_bytes
        removed = []
        for name, _, status in sorted(saved[:-1], key=lambda each: "-" in each[1]):
            if excess > 0:
                with suppress(FileNotFoundError), output.writing(self.path / name):
                    os.unlink(name, dir_fd=self._fd)
                excess -= status.st_size
                removed.append(self.path / name)
        return removed

    def _flight_bytes(self) -> int:
        with suppress(OSError):
            return os.stat(_FLIGHT, dir_fd=self._fd).st_size
        return 0

    def _saved(self) -> list[tuple[str, str, os.stat_result]]:
        """Returns the name, the reason and the status of each saved trace, the oldest first."""
        found = []
        with suppress(OSError):  # On NFS, a folder that was removed can't be listed.
            for name in os.listdir(self._fd):  # noqa: PTH208
                if (match := _SAVED.fullmatch(name)) and (status := look_up(self._fd, name)):
                    found.append((name, match["reason"], status))
        return sorted(found, key=lambda each: each[2].st_mtime_ns)


def _make_and_lock(path: Path) -> int:
    output.make_folder(path)
    with output.writing(path), walk(f"{path}/.") as (folder, _, _):
        fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise TraceFileError(f"Another `gilscope watch` uses {path}.", "Give each its own folder.") from None
    return fd
