"""Holds the Pythons of a launched job at their start. start_hold_helper.py makes the system calls."""

from __future__ import annotations

import errno
import os
import select
import socket
import subprocess
from array import array
from contextlib import suppress

from ...base.errors import HostError
from . import start_hold_helper
from .helpers import start_helper
from .start_hold_helper import MESSAGE, Word


class StartHold:
    """Starts the helper process and talks to it. Make it early: it gets ready while the source opens."""

    def __init__(self) -> None:
        try:
            self._process, self._channel = start_helper(start_hold_helper.__name__, subprocess.PIPE)
        except OSError as error:
            raise HostError(
                f"gilscope can't start a helper process: {error.strerror}.",
                "Check the limits on processes and open files: ulimit -a",
            ) from None
        assert self._process.stdout
        self.fd = self._process.stdout.fileno()  # is readable when there is news, and once the helper is gone
        os.set_blocking(self.fd, False)
        self.has_ended = False
        self._held: set[int] = set()
        self._arrivals: list[int] = []
        self._answer: int | None = None

    def seize(self, pid: int) -> int:
        """Holds the Python that this process is about to exec. Returns why it can't, as an errno, or 0."""
        return self._ask(Word.SEIZE, pid, [])

    def watch(self, ring: int, size: int) -> int:
        """Holds each Python whose exec this BPF ring tells of, unless a Python has started it."""
        return self._ask(Word.WATCH, size, [ring])

    def is_held(self, pid: int) -> bool:
        self._listen()
        return pid in self._held

    def arrivals(self) -> list[int]:
        """Returns the Pythons that have come to wait for `release` since the last call, or have got away."""
        self._listen()
        pids, self._arrivals = self._arrivals, []
        return pids

    def release(self, pid: int) -> None:
        self._held.discard(pid)
        self._tell(Word.RELEASE, pid, [])

    def stop(self) -> None:
        """Lets go of every program, and holds no more."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)  # a fork of our caller's may hold a copy

    def close(self) -> None:
        self.stop()
        with self._process:  # which waits for it
            self._channel.close()

    def _tell(self, word: Word, number: int, fds: list[int]) -> None:
        with suppress(BrokenPipeError, ConnectionResetError):  # its end has let go of them all
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds)
            self._channel.sendmsg([MESSAGE.pack(word, number)], [rights], socket.MSG_NOSIGNAL)

    def _ask(self, word: Word, number: int, fds: list[int]) -> int:
        self._answer = None
        self._tell(word, number, fds)
        poll = select.poll()
        poll.register(self.fd, select.POLLIN)
        while self._answer is None and not self.has_ended:
            poll.poll()
            self._listen()
        return errno.ESRCH if self._answer is None else self._answer

    def _listen(self) -> None:
        with suppress(BlockingIOError):
            while messages := os.read(self.fd, 512 * MESSAGE.size):
                for word, number in MESSAGE.iter_unpack(messages):
                    self._hear(Word(word), number)
            self.has_ended = True
            self._arrivals += self._held
            self._held.clear()

    def _hear(self, word: Word, number: int) -> None:
        if word == Word.DONE:
            self._answer = number
        elif word == Word.LOADING:
            self._held.add(number)
        else:
            self._arrivals.append(number)
            if word == Word.LET_GO:
                self._held.discard(number)
