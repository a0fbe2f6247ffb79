"""Reading a live process's memory, without stopping it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...base.errors import TargetError
from ..binary.files import Descriptor

MAX_READ = 64 << 20  # sizes come from the target too


class Unreadable(TargetError):
    """The address is not mapped, the process is gone, or we may not read it."""


class Memory:
    """One program image. /proc/PID/mem is bound to it when opened, so it follows no exec or reused PID."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._file = _open(pid)

    def read(self, address: int, size: int) -> bytes:
        data = self.read_upto(address, size)
        if len(data) != size:
            raise Unreadable(f"Can't read {size} bytes at {address:#x} in process {self.pid}.")
        return data

    def read_upto(self, address: int, size: int) -> bytes:
        """The bytes before the first page that can't be read: perhaps none."""
        try:
            return os.pread(self._file.fd, min(size, MAX_READ), address)
        except (OSError, OverflowError):
            return b""

    def u64(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def u32(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little")

    def i32(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little", signed=True)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Memory:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open(pid: int) -> Descriptor:
    try:
        for task in task_folders(pid):
            with suppress(ProcessLookupError, FileNotFoundError):
                (task / "exe").readlink()  # fails for a thread that has let go of its memory
                return Descriptor(os.open(task / "mem", os.O_RDONLY))
    except PermissionError:
        raise Unreadable(f"Not allowed to read process {pid}.", "Run gilscope with sudo.") from None
    raise Unreadable(f"Process {pid} is gone.")


def task_folders(pid: int) -> Iterator[Path]:
    """The process's folder in /proc, then its threads': a main thread that has exited shows no memory."""
    yield Path(f"/proc/{pid}")
    with suppress(FileNotFoundError, ProcessLookupError):
        # Only /proc/TID has map_files; /proc/PID/task/TID does not.
        yield from [Path("/proc", task.name) for task in Path(f"/proc/{pid}/task").iterdir()]
