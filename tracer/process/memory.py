"""The interface to a process's memory. live.py implements it for a running process."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ...base.errors import TargetError

MAX_READ_BYTES = 64 << 20  # sizes come from the target too


class Unreadable(TargetError):
    """The address is not mapped, the process is gone, or we may not read it."""


class Memory(ABC):
    """Reads bytes and little-endian numbers by address. An implementation needs only `read_upto`."""

    @abstractmethod
    def read_upto(self, address: int, size: int) -> bytes:
        """Returns the bytes before the first page that can't be read: perhaps none. It never raises."""

    def read(self, address: int, size: int) -> bytes:
        """Returns exactly `size` bytes, or raises Unreadable."""
        data = self.read_upto(address, size)
        if len(data) != size:
            raise Unreadable(f"Can't read {size} bytes at {address:#x}.")
        return data

    def u64(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def u32(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little")

    def close(self) -> None:  # noqa: B027
        """Frees whatever the implementation keeps open."""

    def __enter__(self) -> Memory:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
