"""Turns the probes' counts of what they could not record into Gaps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ...tracefile.records import Gap
from .abi import CONSTANTS

_STACK = CONSTANTS["CAUSE_STACK"]
_CAUSES = {
    CONSTANTS["CAUSE_RING"]: "the ring buffer overflowed",
    CONSTANTS["CAUSE_MAP"]: "a kernel map was full",
    CONSTANTS["CAUSE_NESTING"]: f"more than {CONSTANTS['MAX_HELD']} one-time initializers were nested",
    _STACK: "there was no room for some stacks, so an event has none unless its place came up again",
    CONSTANTS["CAUSE_JUMP"]: "a signal handler jumped out of gilscope's library",
}


class LossCounter:
    def __init__(self) -> None:
        self._known = dict.fromkeys(_CAUSES, (0, 0))  # the count, and the time of the last

    def new(self, read: Callable[[int], Any], acknowledge: Callable[[int, int], None]) -> Iterator[Gap]:
        """Yields a Gap for each cause whose count has grown. `read` returns a cause's `struct loss`."""
        for cause, words in _CAUSES.items():
            loss = read(cause)
            known, known_end = self._known[cause]
            if loss.count > known:
                acknowledge(cause, loss.count)
                self._known[cause] = loss.count, loss.last
                # If losses went on while we acknowledged the last lot, `first` is still that lot's.
                start = max(loss.first, known_end)
                yield Gap(None, words, start, max(start, loss.last), (loss.count - known) * (cause != _STACK))
