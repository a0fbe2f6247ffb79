"""Makes the memory that the recorder shares with the job. bpf/preload/shared.h defines what is in it.

It is a System V segment. Unlike a file, that can't be cut short under us, can't fill up a small /dev/shm, and
takes none of the job's descriptors. It is marked for removal at once, so it ends with its last user.
"""

from __future__ import annotations

import ctypes
import os
import struct
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ....base.errors import HostError
from .. import abi

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.shmget.argtypes = ctypes.c_int, ctypes.c_size_t, ctypes.c_int
_LIBC.shmat.restype = ctypes.c_ssize_t
_LIBC.shmdt.argtypes = (ctypes.c_ssize_t,)
_IPC_PRIVATE, _IPC_RMID, _IPC_SET, _IPC_STAT = 0, 0, 1, 2
_OWNER_ONLY, _NO_RESERVE = 0o600, 0o10000
_STATUS_BYTES, _OWNER_OFFSET = 256, 4  # room for a struct shmid_ds, and where its uid and gid are

_PAGE_BYTES = 4096
_WAYS = abi.CONSTANTS["WAYS"]
# For each ring: the bytes of a chunk, and how many times larger its pool is than the kernel's ring would be.
# Each thread keeps a chunk of events and one of orders, and most chunks of the others are partly empty.
_CHUNKS = {"events": (4096, 4), "orders": (2048, 8), "notes": (640, 4), "captures": (68 << 10, 2)}
_MIN_CHUNKS = 2


class Pool(NamedTuple):
    """The parts of one ring."""

    owners: np.ndarray  # for each chunk, the image that has claimed it, or 0
    heads: np.ndarray  # of `struct chunk`
    bodies: np.ndarray  # a row of bytes for each


class SharedMemory:
    """The segment, with views of its parts. It is detached once the last view is gone."""

    def __init__(self, sizes: Mapping[str, int], owner: tuple[int, int] | None) -> None:
        """Makes a segment that `owner`, a uid and a gid, may use too."""
        header = abi.struct("shared")(
            seen_buckets=max(1, sizes["seen"] // _WAYS), lock_buckets=max(1, sizes["locks"] // _WAYS)
        )
        self.lock_buckets: int = header.lock_buckets
        self._size = ctypes.sizeof(header)
        header.seen = self._add(header.seen_buckets * ctypes.sizeof(abi.struct("seen_bucket")))
        pools = {name: header.pools[abi.CONSTANTS[f"RING_{name.upper()}"]] for name in _CHUNKS}
        for name, pool in pools.items():
            pool.chunk_bytes, factor = _CHUNKS[name]
            pool.count = max(_MIN_CHUNKS, sizes[name] * factor // pool.chunk_bytes)
            pool.owners, pool.chunks = self._add(4 * pool.count), self._add(pool.count * pool.chunk_bytes)

        self.id, memory = _new_segment(self._size, owner)
        ctypes.memmove(memory, ctypes.byref(header), ctypes.sizeof(header))
        self.header: Any = abi.struct("shared").from_buffer(memory)
        self.seen = np.frombuffer(memory, abi.struct("seen_bucket"), header.seen_buckets, header.seen)
        self.pools = {name: _view(memory, pool) for name, pool in pools.items()}

    def _add(self, size: int) -> int:
        """Returns the offset of a new part."""
        start = self._size + -self._size % _PAGE_BYTES
        self._size = start + size
        return start


def _view(memory: Any, pool: Any) -> Pool:
    head = np.dtype(abi.struct("chunk"))
    chunk = np.dtype([("head", head), ("body", np.uint8, pool.chunk_bytes - head.itemsize)])
    chunks = np.frombuffer(memory, chunk, pool.count, pool.chunks)
    return Pool(np.frombuffer(memory, np.uint32, pool.count, pool.owners), chunks["head"], chunks["body"])


def _new_segment(size: int, owner: tuple[int, int] | None) -> tuple[int, Any]:
    id = _checked(_LIBC.shmget(_IPC_PRIVATE, size, _OWNER_ONLY | _NO_RESERVE))
    try:
        address = _checked(_LIBC.shmat(id, None, 0))
    finally:
        _LIBC.shmctl(id, _IPC_RMID, None)  # Linux lets others attach all the same
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _LIBC.shmdt, address).atexit = False
    if owner:
        status = ctypes.create_string_buffer(_STATUS_BYTES)
        _checked(_LIBC.shmctl(id, _IPC_STAT, status))
        struct.pack_into("II", status, _OWNER_OFFSET, *owner)
        _checked(_LIBC.shmctl(id, _IPC_SET, status))
    return id, memory


def _checked(result: int) -> int:
    if result == -1:
        raise HostError(
            f"gilscope can't make memory to share with the job: {os.strerror(ctypes.get_errno())}.",
            "It needs about 250 MB of System V shared memory. Check `ipcs -lm` and `ulimit -v`.",
        )
    return result
