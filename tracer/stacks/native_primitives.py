"""Guesses what a bare futex stands for, from the words in its callers' symbols and from its value.

Languages and libraries build their own locks and conditions on futexes, but they all use the same few words.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ..binary.elf import Binary
from ..process.glibc import LIBRARIES
from .unwind import NativeFrame

_SEARCHED_FRAMES = 6
_MAX_SYMBOL_CHARS = 160  # further on come the types of the arguments, which prove nothing
_CONTENDED = 2  # what a thread sleeps on in the classic futex mutex
_RUST = re.compile(r"^_R|17h[0-9a-f]{16}E")
_LANGUAGE_RUNTIMES = (*LIBRARIES, "libstdc++", "libc++", "libstd-")


class Primitive(NamedTuple):
    """What a native thread seems to sleep on."""

    noun: str
    is_lock: bool


# The first row that fits any frame wins, since a condition may be built from a mutex's code.
_WORDS = (
    (re.compile(r"cond_?var|condition_variable|await|lockwhen", re.I), "Condvar", "condition", False),
    (re.compile(r"barrier(?:_|\d+)?wait", re.I), "Barrier", "barrier", False),
    (re.compile(r"rw_?lock|shared_?mutex", re.I), "RwLock", "read-write lock", True),
    (re.compile(r"mutex", re.I), "Mutex", "mutex", True),
    (re.compile(r"\dOnce\d|[Cc]all_?[Oo]nce(?:Impl|_slow)"), "Once", "one-time initialization", True),
    (re.compile(r"spin_?lock", re.I), "spin lock", "spin lock", True),
)


def callers(natives: Sequence[NativeFrame]) -> list[NativeFrame]:
    """Returns the innermost frames, without those of libc and of the languages' own libraries."""
    return [
        frame
        for frame in natives
        if frame.module and not (frame.module.binary.soname or "").startswith(_LANGUAGE_RUNTIMES)
    ]


def named_primitive(natives: Sequence[NativeFrame]) -> Primitive | None:
    """Returns the primitive that the symbols of the innermost frames name, if they name one."""
    outside_libc = [f for f in natives if f.module and f.module.binary.soname not in LIBRARIES]
    found = (_in_symbol(f.module.binary, f.address) for f in outside_libc[:_SEARCHED_FRAMES] if f.module)
    return min(filter(None, found), default=(0, None))[1]


def looks_like_lock(natives: Sequence[NativeFrame], futex_value: int) -> bool:
    """Whether a thread that sleeps on a bare futex seems to wait for a lock, and not for a signal."""
    primitive = named_primitive(natives)
    return primitive.is_lock if primitive else futex_value == _CONTENDED


@lru_cache(maxsize=4096)
def _in_symbol(binary: Binary, address: int) -> tuple[int, Primitive] | None:
    if symbol := binary.symbol_at(address):
        for row, (pattern, rust_type, noun, is_lock) in enumerate(_WORDS):
            if pattern.search(symbol.name, 0, _MAX_SYMBOL_CHARS):
                return row, Primitive(f"Rust {rust_type}" if _RUST.search(symbol.name) else noun, is_lock)
    return None
