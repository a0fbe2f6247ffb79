"""Catches the signals that would otherwise end gilscope in the middle of a recording."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

# These end a recording. A launched command is sent each of them, and the user's signals too.
ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2)


class Received(NamedTuple):
    """A signal that has arrived."""

    number: signal.Signals
    time: int  # CLOCK_MONOTONIC nanoseconds


def ignored() -> list[int]:
    """Returns the signals that gilscope was started to ignore, by nohup or by `&` in a script."""
    return [number for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]


@contextmanager
def catching(numbers: Iterable[int]) -> Iterator[list[Received]]:
    """Yields a list that gains each of these signals. Only SIGINT and SIGTERM are caught if ignored."""
    received: list[Received] = []

    def note(number: int, _frame: object) -> None:
        received.append(Received(signal.Signals(number), time.monotonic_ns()))

    caught = set(numbers) - (set(ignored()) - {signal.SIGINT, signal.SIGTERM})
    before = {number: signal.signal(number, note) for number in caught}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def deferring_keyboard_interrupt() -> Iterator[list[Received]]:
    """Notes Ctrl-C as `catching` does, and raises KeyboardInterrupt only once the block has ended."""
    is_main = threading.current_thread() is threading.main_thread()
    would_raise = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with catching([signal.SIGINT] if would_raise else []) as received:
        try:
            yield received
        finally:
            if received:
                raise KeyboardInterrupt
