"""Orders the recorder's accesses to memory that it shares with the probes."""

from __future__ import annotations

import ctypes

_LIBC = ctypes.PyDLL(None)  # its calls keep the GIL, which could take milliseconds to get back


class Fence:
    """Keeps one thread's earlier reads and writes before its later ones.

    libc exports no fence, and libatomic is often not installed. But pthread_spin_unlock is a store-release
    (L), and pthread_spin_trylock has a load-acquire (A). Arm's memory model (`bob` in aarch64.cat) orders
    any access before a later L, an L before a later A, and an A before any later access. On x86-64, taking
    the lock is a locked instruction, which is a fence.
    """

    def __init__(self) -> None:
        self._lock = ctypes.byref(ctypes.c_int())
        _LIBC.pthread_spin_init(self._lock, 0)
        _LIBC.pthread_spin_trylock(self._lock)

    def __call__(self) -> None:
        _LIBC.pthread_spin_unlock(self._lock)
        _LIBC.pthread_spin_trylock(self._lock)
