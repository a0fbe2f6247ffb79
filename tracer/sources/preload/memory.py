"""Makes the memory that the recorder shares with the job. bpf/preload/shared.h defines what is in it.

It is made of System V segments. Unlike a file, one can't be cut short under us, can't fill up a small
/dev/shm, and takes none of the job's descriptors. Each is marked for removal at once, so it ends with its
last user.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ....base.errors import HostError
from .. import abi
from ..fence import Fence

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.shmget.argtypes = ctypes.c_int, ctypes.c_size_t, ctypes.c_int
_LIBC.shmat.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_int
_LIBC.shmat.restype = ctypes.c_ssize_t
_IPC_PRIVATE, _IPC_RMID, _IPC_SET, _IPC_STAT = 0, 0, 1, 2
_OWNER_ONLY, _NO_RESERVE, _REPLACE_MAPPING = 0o600, 0o10000, 0o40000
_STATUS_BYTES, _OWNER_OFFSET = 256, 4  # room for a struct shmid_ds, and where its uid and gid are

_WAYS = abi.CONSTANTS["WAYS"]
_MIN_CHUNKS = 2
_MAX_SEGMENTS = abi.CONSTANTS["MAX_SEGMENTS_PER_RING"]
_SEGMENT_BYTES = 8 << 20  # As it starts, a process maps each one whole for a moment.


class _Shape(NamedTuple):
    chunk_bytes: int
    chunks_per_slab: int
    factor: int  # how many times larger the pool is than the kernel's ring would be


# Each thread keeps a chunk of events and one of orders, and most chunks of the others are partly empty.
_SHAPES = {
    "events": _Shape(4096, 64, 4),
    "orders": _Shape(2048, 32, 8),
    "notes": _Shape(640, 128, 4),
    "captures": _Shape(68 << 10, 4, 2),
}


class Pool(NamedTuple):
    """The parts of one ring."""

    owners: np.ndarray  # for each chunk, the image that has claimed it, or 0
    heads: np.ndarray  # of `struct chunk`
    bodies: np.ndarray  # a row of bytes for each


class SharedMemory:
    """The segments, with views of their parts. Each is detached once its last view is gone."""

    def __init__(self, sizes: Mapping[str, int], owner: tuple[int, int] | None) -> None:
        """Makes segments that `owner`, a uid and a gid, may use too."""
        header = abi.struct("shared")(
            seen_buckets=max(1, sizes["seen"] // _WAYS), lock_buckets=max(1, sizes["locks"] // _WAYS)
        )
        self.lock_buckets: int = header.lock_buckets
        self._size, self._forgotten, self._fence = ctypes.sizeof(header), 0, Fence()
        pools = {name: header.pools[abi.CONSTANTS[f"RING_{name.upper()}"]] for name in _SHAPES}
        chunks = {name: _new_chunks(pool, _SHAPES[name], sizes[name], owner) for name, pool in pools.items()}
        for pool in pools.values():
            pool.owners = self._add(4 * pool.count)

        [self.id], memory = _new_segments(self._size, self._size, owner)
        memory.write(bytes(header))
        self.header: Any = abi.struct("shared").from_buffer(memory)
        owners = {name: np.frombuffer(memory, np.uint32, p.count, p.owners) for name, p in pools.items()}
        self.pools = {name: Pool(owners[name], each["head"], each["body"]) for name, each in chunks.items()}

    def forget_site(self, site: int) -> None:
        """Asks the library to send this site's stack again."""
        self.header.forgotten[self._forgotten % len(self.header.forgotten)] = site
        self._forgotten += 1
        self._fence()
        self.header.forgotten_count = self._forgotten

    def _add(self, size: int) -> int:
        """Returns the offset of a new part."""
        start = _rounded_up(self._size, mmap.PAGESIZE)
        self._size = start + size
        return start


def _rounded_up(number: int, unit: int) -> int:
    return number + -number % unit


def _new_chunks(pool: Any, shape: _Shape, size: int, owner: tuple[int, int] | None) -> np.ndarray:
    """Returns the chunks of a new ring, and describes them in a `struct pool`."""
    pool.chunk_bytes, pool.chunks_per_slab = shape.chunk_bytes, shape.chunks_per_slab
    pool.count = max(_MIN_CHUNKS, size * shape.factor // shape.chunk_bytes)
    unit = math.lcm(shape.chunks_per_slab * shape.chunk_bytes, mmap.PAGESIZE)
    total = _rounded_up(pool.count * shape.chunk_bytes, unit)
    segment_bytes = _rounded_up(max(_SEGMENT_BYTES, math.ceil(total / _MAX_SEGMENTS)), unit)
    pool.chunks_per_segment = segment_bytes // shape.chunk_bytes
    ids, memory = _new_segments(total, segment_bytes, owner)
    pool.segments[: len(ids)] = ids
    head = np.dtype(abi.struct("chunk"))
    chunk = np.dtype([("head", head), ("body", np.uint8, shape.chunk_bytes - head.itemsize)])
    return np.frombuffer(memory, chunk, pool.count)


def _new_segments(total: int, each: int, owner: tuple[int, int] | None) -> tuple[list[int], mmap.mmap]:
    """Returns the ids of new segments of at most `each` bytes, and a mapping that has them end to end."""
    try:
        memory = mmap.mmap(-1, total, mmap.MAP_PRIVATE)
    except OSError as error:
        raise _shortage(error.errno or 0) from error
    address = ctypes.addressof(ctypes.c_uint8.from_buffer(memory))
    return [_new_segment(address + at, min(each, total - at), owner) for at in range(0, total, each)], memory


def _new_segment(address: int, size: int, owner: tuple[int, int] | None) -> int:
    id = _checked(_LIBC.shmget(_IPC_PRIVATE, size, _OWNER_ONLY | _NO_RESERVE))
    try:
        _checked(_LIBC.shmat(id, address, _REPLACE_MAPPING))
    finally:
        _LIBC.shmctl(id, _IPC_RMID, None)  # Linux lets others attach all the same
    if owner:
        status = ctypes.create_string_buffer(_STATUS_BYTES)
        _checked(_LIBC.shmctl(id, _IPC_STAT, status))
        struct.pack_into("II", status, _OWNER_OFFSET, *owner)
        _checked(_LIBC.shmctl(id, _IPC_SET, status))
    return id


def _checked(result: int) -> int:
    if result == -1:
        raise _shortage(ctypes.get_errno())
    return result


def _shortage(errno: int) -> HostError:
    return HostError(
        f"gilscope can't make memory to share with the job: {os.strerror(errno)}.",
        "It needs about 250 MB of System V shared memory, in 30 segments. Check `ipcs -lm` and `ulimit -v`.",
    )
