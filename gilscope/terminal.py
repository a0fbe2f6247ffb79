"""A full-screen terminal with single keys, which is put back as it was however the program ends."""

from __future__ import annotations

import os
import select
import signal
import sys
import termios
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def terminal_size() -> tuple[int, int]:
    """Columns and rows, from the terminal itself: an inherited COLUMNS goes stale at a resize."""
    with suppress(OSError):
        if all(size := os.get_terminal_size(sys.stdout.fileno())):
            return size.columns, size.lines
    return 80, 24


@contextmanager
def ending_signals() -> Iterator[list[int]]:
    """Yields a list that gains each signal which would have ended the program without its cleanup."""
    received: list[int] = []
    before = {number: signal.signal(number, lambda got, _: received.append(got)) for number in _ENDINGS}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def single_keys() -> Iterator[Callable[[], str]]:
    """Yields a function that returns what was typed since its last call, without blocking."""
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
                return os.read(fd, 64).decode(errors="ignore")
        return ""

    termios.tcsetattr(fd, termios.TCSANOW, mode)
    try:
        yield typed
    finally:
        with suppress(termios.error):
            termios.tcsetattr(fd, termios.TCSAFLUSH, before)
