"""Defines the interface between the recorder and a source of events."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from ...tracefile.recording import Table
from ...tracefile.records import Coverage, Gap, Header, Hold
from ..binary.elf import Binary
from ..cpython.interpreter import Interpreter
from ..process.space import AddressSpace

RingName = Literal["events", "orders", "captures"]
ENDED_UNPROBED = "a Python ended before it could be probed"  # the cause of a Gap


class Ring(Protocol):
    """A queue of the records that bpf/gilscope.h defines. Only one thread at a time may drain it."""

    def backlog(self) -> int:
        """Returns how many bytes wait to be read."""

    def drain(self) -> Iterator[memoryview]:
        """Yields each record that is ready. One is valid only until the next is asked for."""

    def drain_fixed(self, record: np.dtype[Any]) -> Table:
        """Returns all the records that are ready, in a ring where they all have one type."""


class Notes(Protocol):
    """The news of processes, threads and mappings."""

    fd: int  # is readable when a note wants a quick answer

    def drain(self) -> Iterable[Any]:
        """Returns each new `struct note`, in order of time.

        A mapping with no length means that some are missing: its pid's, or with no pid, any process's.
        """


class Subject(NamedTuple):
    """An image that is to be probed."""

    process: int  # the id of its Process record
    pid: int
    key: int
    space: AddressSpace
    interpreter: Interpreter


class Probes(Protocol):
    """Controls and queries the probes that a source has set in one image."""

    since: int  # when it began to watch waits; 0 if the image itself says that, with a WHAT_WATCHED
    missed_since_start: str | None  # why it could not watch all that was asked, if it never could

    @property
    def window_since(self) -> int | None:
        """When it began to watch holds too. It is None while it doesn't."""

    def problem(self) -> str | None:
        """Returns why the image has turned out not to be watched, if so."""

    def add_library(self, binary: Binary) -> bool:
        """Probes a library that has just been mapped, and returns whether it needed any probe."""

    def stop_watching_deletes(self) -> None:
        """Takes the probe off operator delete, which has been called too often to go on watching it."""

    def main_thread_exited(self, when: int) -> str:
        """Goes on as well as it can with the other threads, and returns what was missed, for a Gap."""

    def coverage(self, now: int) -> Iterable[Coverage]:
        """Returns the windows that have closed since the last call, and the open one so far."""

    def held_locks(self, tid: int) -> list[Hold]:
        """Returns what a thread was seen to take in the present window, and has not yet released."""

    def pointer_to_lock(self, address: int) -> int:
        """Returns the field of the Lock or RLock that points to the semaphore at this address, or 0."""

    def gil_stuck_at(self) -> int:
        """Returns when a waiter last found that the GIL had not moved for two switch intervals, or 0."""

    def end(self, when: int) -> None:
        """Takes the probes off."""


class Source(Protocol):
    """Follows processes, probes their interpreters, and fills the rings."""

    # A new Python is watched from its start only if ptrace holds it there. Otherwise it waits by itself.
    needs_hold: bool

    def execs(self) -> tuple[int, int]:
        """If it `needs_hold`, returns the descriptor and size of a BPF ring that gets each exec's pid."""

    def new_header(self) -> Header:
        """Returns the Header of a trace that starts now, with what this source really watches."""

    def environment(self, base: Mapping[str, str]) -> Mapping[str, str]:
        """Returns the variables to set for a launched command, which would otherwise have `base`."""

    def ring(self, name: RingName) -> Ring:
        """Opens one of the rings. Each is opened once."""

    def notes(self) -> Notes:
        """Opens the notes, once."""

    def new_losses(self) -> Iterable[Gap]:
        """Returns a Gap for each cause of loss since the last call."""

    def forget_site(self, site: int) -> None:
        """Makes the source send this site's stack again, since the recorder had to drop it."""

    def follow(self, pid: int) -> int:
        """Starts to follow a running process, and returns its key."""

    def look_at(self, pid: int) -> None:
        """Makes the next notes tell of a process's latest exec and its libraries, if they might not."""

    def unfollow(self, pid: int) -> None:
        """Stops following a process that has ended unnoticed."""

    def key_of(self, pid: int) -> int | None:
        """Returns the key of a followed process. It is None from the start of its exit."""

    def is_current(self, pid: int, key: int) -> bool:
        """Returns False if a process has gone on from this image by an exec, even if no note says so yet."""

    def followed(self) -> set[int]:
        """Returns the pids of all the followed processes that run, even if their notes were lost."""

    def last_signalled(self, pid: int, number: int) -> int | None:
        """Returns when a process was last sent a signal that it heeds: 0 if never, None if unknown."""

    def probe(self, subject: Subject) -> Probes:
        """Starts to watch an interpreter. Raises GilscopeError, and leaves nothing behind, if it can't."""

    def decline(self, pid: int, space: AddressSpace) -> None:
        """Lets an interpreter that can't be probed run on, if it waits for that."""

    def registers(self, pid: int) -> Mapping[int, bytes]:
        """Returns, by tid, the `struct pt_regs` of those threads for which it can tell."""

    def limit_overhead(self) -> bool:
        """Opens and closes windows. While it returns True, it wants a call every few milliseconds."""

    def stop_events(self) -> None:
        """Stops all expensive work. Processes are still followed, so that they can be signalled."""

    def close(self) -> None:
        """Waits until nothing of the source is left in any process."""
