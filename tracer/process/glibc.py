"""What gilscope knows of glibc: where struct pthread keeps things, and where locks keep their owners.

glibc describes struct pthread to debuggers in its _thread_db_* symbols. They are exported from 2.34;
before that they are in libpthread's symbol table, which may be stripped.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass

from ...base.errors import UnsupportedError
from ..binary.cpu import ARM64, CPU
from ..binary.elf import Binary
from ..binary.references import thread_pointer_offset
from .memory import Memory
from .space import AddressSpace, Module

# These are ABI, by way of the static initializers.
MUTEX_BYTES = CPU.mutex_size
COND_BYTES = 48
MUTEX_OWNER_OFFSET = 8
RWLOCK_WRITER_OFFSET = 24

KEY_BYTES = 16  # struct pthread_key_data: a sequence number, then the data
KEYS_IN_PTHREAD = 32  # later keys are in blocks on the heap
_PTHREAD_BYTES = 2560  # more than the struct has
LIBRARIES = ("libc.so.6", "libpthread.so.0")

# struct pthread's `tid` and `specific`, which have not moved since 2.17.
_TID, _SPECIFIC = (0xD0, 0x310) if CPU is ARM64 else (0x2D0, 0x510)


@dataclass(frozen=True, slots=True)
class Glibc:
    modules: tuple[Module, ...]  # libc and, where the thread functions are there, libpthread
    pthread_offset: int  # from the thread pointer to struct pthread, which is what pthread_self() returns
    tid_offset: int  # in struct pthread
    key_offset: int  # in struct pthread: the data word of key 0


def find_glibc(space: AddressSpace) -> Glibc:
    """Returns the layout of a process's glibc. Raises UnsupportedError if it has another C library."""
    by_name = {module.binary.soname: module for module in reversed(space.modules)}
    libc, libpthread = (by_name.get(name) for name in LIBRARIES)
    if libc is None:
        musl = any("musl" in f"{module.binary.path} {module.binary.soname}" for module in space.modules)
        raise UnsupportedError(
            f"This Python runs on {'musl' if musl else 'a statically linked or unknown C library'}, "
            "whose locks gilscope can't read.",
            "Run the program on a Python that is linked dynamically against glibc, such as Debian's.",
        )
    # From 2.34, libpthread is an empty shell.
    modules = (libc, libpthread) if libpthread and libpthread.binary.exported("pthread_create") else (libc,)
    threads = modules[-1].binary
    if not threads.exported("pthread_create"):
        raise UnsupportedError(
            "This Python's glibc keeps its locks in libpthread, which is not loaded.",
            "Link the program with -pthread.",
        )
    # The first block of keys lies just before `specific`, the array that points to it.
    first_block = _field(threads, "specific", _SPECIFIC) - KEYS_IN_PTHREAD * KEY_BYTES
    return Glibc(modules, _pthread_offset(libc.binary), _field(threads, "tid", _TID), first_block + 8)


def thread_around(memory: Memory, address: int, libc: Glibc | None) -> int | None:
    """Returns the native id of the thread whose struct pthread has this address.

    pthread_join sleeps on a field of that struct: its tid, or from 2.43 its joinstate. The struct is known
    by its pointer to its own first block of keys, which lies just before that pointer.
    """
    block_bytes = KEYS_IN_PTHREAD * KEY_BYTES
    tid, specific = (libc.tid_offset, libc.key_offset - 8 + block_bytes) if libc else (_TID, _SPECIFIC)
    start = (address - _PTHREAD_BYTES + specific) & -8
    raw = memory.read_upto(start, _PTHREAD_BYTES + 8)
    for index, (word,) in enumerate(struct.iter_unpack("<Q", raw[: len(raw) & -8])):
        if word == (at := start + 8 * index) - block_bytes:
            return int.from_bytes(memory.read_upto(at - specific + tid, 4), "little")
    return None


def rwlock_around(futex: int, value: int) -> int:
    """Returns the address of a pthread_rwlock_t, given the word and value that a thread sleeps on."""
    if futex % 8:
        return futex - 12  # __writers_futex
    return futex - 8 if value < 4 else futex  # __wrphase_futex, or __readers with its RWAITING bit


def _field(binary: Binary, name: str, usual: int) -> int:
    """Returns the offset of a field of struct pthread, or `usual` if glibc doesn't describe it."""
    address = binary.address_of(f"_thread_db_pthread_{name}")
    raw = b"" if address is None else binary.read(address, 12)
    return int(struct.unpack("<3I", raw)[2]) if len(raw) == 12 else usual  # bits, count, offset


def _pthread_offset(libc: Binary) -> int:
    """Returns the distance from the thread pointer to struct pthread, which ends there on arm64."""
    if libc.headers.cpu is not ARM64:
        return 0
    address = libc.exported("pthread_self")
    offset = None if address is None else thread_pointer_offset(libc, address)
    if not offset:
        raise UnsupportedError(
            f"gilscope can't tell how {libc.name} lays out its threads.", "Use a glibc of 2.17 or later."
        )
    return offset
