"""The user's terminal: its size, who shares it, single keys, and its modes, which are always put back."""

from __future__ import annotations

import os
import re
import select
import sys
import termios
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from .tracer.process import procfs

_ARROW = re.compile(r"\x1b[\[O]([AB])")


def terminal_size() -> tuple[int, int]:
    """Returns the columns and rows, from the terminal itself: an inherited COLUMNS may be stale."""
    with suppress(OSError):
        if all(size := os.get_terminal_size(sys.stdout.fileno())):
            return size.columns, size.lines
    return 80, 24


def has_terminal_to_itself(pids: Iterable[int]) -> bool:
    """Returns whether stderr is a terminal that neither these processes nor a shell's prompt write to."""
    if not sys.stderr.isatty() or _is_in_background(sys.stderr.fileno()):
        return False
    ours, pid = set(), os.getpid()
    while pid:  # sudo gives us a terminal of its own, and copies it to its caller's
        ours.add(procfs.terminal(pid))
        pid = procfs.parent(pid) or 0
    return (ours - {0}).isdisjoint(map(procfs.terminal, pids))


def _is_in_background(terminal: int) -> bool:
    with suppress(OSError):  # it is not our controlling terminal
        return os.tcgetpgrp(terminal) != os.getpgrp()
    return False


@contextmanager
def restoring_modes(is_needed: Callable[[], bool]) -> Iterator[None]:
    """Puts back the terminal's modes, such as echo. A shell does so only if a signal kills its child."""
    fd = next((fd for fd in range(3) if os.isatty(fd) and not _is_in_background(fd)), None)
    modes = None if fd is None else termios.tcgetattr(fd)
    try:
        yield
    finally:
        if fd is not None and modes and is_needed() and not _is_in_background(fd):
            with suppress(termios.error):  # the terminal has hung up
                termios.tcsetattr(fd, termios.TCSANOW, modes)


@contextmanager
def single_keys() -> Iterator[Callable[[], str]]:
    """Yields a function that returns what was typed since its last call, without blocking.

    The up and down arrows come as "k" and "j".
    """
    if not (sys.stdin and sys.stdin.isatty()):
        yield lambda: ""
        return
    fd = sys.stdin.fileno()
    before, mode = termios.tcgetattr(fd), termios.tcgetattr(fd)
    mode[0] &= ~termios.IXON  # Ctrl-S would block our output, and so the reading of events
    mode[3] &= ~(termios.ICANON | termios.ECHO)
    mode[6][termios.VMIN], mode[6][termios.VTIME] = 0, 0
    mode[6][termios.VSUSP] = 0  # stopped by Ctrl-Z, we would leave probes on with nobody to limit their cost

    def typed() -> str:
        with suppress(OSError):  # the terminal has hung up
            if select.select([fd], [], [], 0)[0]:
                return _ARROW.sub(
                    lambda key: "k" if key[1] == "A" else "j", os.read(fd, 64).decode(errors="ignore")
                )
        return ""

    termios.tcsetattr(fd, termios.TCSANOW, mode)
    try:
        yield typed
    finally:
        with suppress(termios.error):
            termios.tcsetattr(fd, termios.TCSAFLUSH, before)
