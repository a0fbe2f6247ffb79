"""Sets uprobes, always for one process, and removes them. uprobe_helper.py makes the system calls."""

from __future__ import annotations

import errno
import itertools
import os
import socket
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from ....base.errors import HostError
from ...binary.elf import Binary
from .. import abi
from ..helpers import start_helper
from ..ops import Probe
from . import uprobe_helper
from .host import UPROBE_PMU
from .kernel import Kernel

Plan = dict[Binary, list[Probe]]

_T = TypeVar("_T")
_Cookie = abi.struct("cookie")
_TOKEN_MASK = 0xFFFF  # the bits of a token that a cookie has. They are never 0, which means no window.


class UprobeHelper:
    """Starts the helper process and talks to it. Make it early: it gets ready while the probes load."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        try:
            self._process, self._channel = start_helper(uprobe_helper.__name__)
        except OSError as error:
            raise _no_helper(error.strerror) from None

    def attach(self, program: int, binary: int, *arguments: object) -> list[int]:
        with self._lock:
            try:
                uprobe_helper.send(self._channel, ["attach", *arguments], [program, binary])
                error, links = uprobe_helper.receive(self._channel)
            except OSError as failure:
                if failure.errno == errno.EMFILE:
                    raise
                raise _no_helper(failure.strerror) from None
        if error is None:
            raise _no_helper("it has ended")
        if error:
            raise OSError(error, os.strerror(error))
        return links

    def detach(self, links: list[int]) -> None:
        """Hands links to the helper to close. If it is gone, we close the last copies, which is slow."""
        with self._lock:
            with suppress(OSError):
                for some in _batches(links):
                    uprobe_helper.send(self._channel, ["take"], list(some))
            for link in links:
                os.close(link)
            with suppress(OSError):
                uprobe_helper.send(self._channel, ["close"], [])

    def close(self) -> None:
        """Waits until all that was detached is gone."""
        with self._channel, suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)  # a fork of our caller's may hold a copy
        self._process.wait()


def _no_helper(reason: str | None) -> HostError:
    return HostError(
        f"The helper process that sets the probes is not running: {reason}.",
        f"Check that {sys.executable} can be run, and that nothing kills it.",
    )


class Uprobes:
    def __init__(self, kernel: Kernel, helper: UprobeHelper) -> None:
        self.multi = kernel.multi
        self._program = kernel.programs["on_uprobe"]
        self._pmu = None if self.multi else int(UPROBE_PMU.read_text())
        self._tokens = (number for number in itertools.count(1) if number & _TOKEN_MASK)
        self._helper = helper

    def token(self) -> int:
        """Returns a new token for a set of probes, which count only while their target has it."""
        return next(self._tokens)

    def attach(self, plan: Plan, tid: int, token: int) -> list[int]:
        """Sets all the probes, or none, in the process of the living thread `tid`, and returns the links."""
        assert tid > 0  # 0 would mean every process
        links: list[int] = []
        try:
            for binary, probes in plan.items():
                for some in _batches(probes):
                    sites = [(probe.offset, _cookie(probe, token)) for probe in some]
                    links += self._helper.attach(self._program, binary.fd, self._pmu, tid, sites)
        except (OSError, HostError):
            self.detach(links)
            raise
        return links

    def detach(self, links: Iterable[int]) -> None:
        """Has the probes of these links removed, without waiting for that."""
        self._helper.detach(list(links))


def _batches(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (
        items[start : start + uprobe_helper.MAX_FDS_IN_MESSAGE]
        for start in range(0, len(items), uprobe_helper.MAX_FDS_IN_MESSAGE)
    )


def _cookie(probe: Probe, token: int) -> int:
    arguments = sum(word + 1 << 4 * index for index, word in enumerate(probe.arguments))
    cookie = _Cookie(
        probe.op, probe.hint, probe.pushed // 8, not probe.emulated, arguments, token & _TOKEN_MASK
    )
    return int.from_bytes(bytes(cookie), "little")
