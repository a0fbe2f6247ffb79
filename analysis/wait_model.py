"""The part of a Run that says where threads and tasks waited, and for whom. Ids and times are the Run's."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..tracefile.resources import Resource


@dataclass(slots=True, kw_only=True)
class Ender:
    """Threads or tasks that some of a place's waiting was for, and what they mostly did meanwhile.

    Where the one who ended a wait had itself been waiting, this is whom that one waited for, and so on.
    """

    process: int
    threads: tuple[int, ...]  # the one that was waited for most comes first
    tasks: tuple[str, ...] = ()  # their names, if they are tasks on those threads
    total_ns: int
    site: int = 0
    asleep: bool = False  # they slept there, until a timer or something outside the job woke them


@dataclass(slots=True, kw_only=True)
class WaitPlace:
    """All the waits that one process made for one thing, from one line of its own code."""

    process: int
    threads: tuple[int, ...]  # the one that waited longest comes first
    tasks: tuple[str, ...] = ()  # their names, if it was tasks on those threads that waited
    on: str  # "pool, a queue.Queue"
    resource: Resource | None = None  # None for a lock
    lock: int | None = None
    for_work: bool = False
    count: int
    total_ns: int
    max_ns: int
    first: int  # when the first of them began
    last: int  # and when the last ended
    site: int  # the stack with the most waiting
    sampled: bool = False  # the figures are estimates from samples
    ended_by: list[Ender] = field(default_factory=list)  # the greatest first
    woken: dict[tuple[int, int], int] = field(default_factory=dict)  # how often, by waiter and direct waker


@dataclass(frozen=True, slots=True)
class HolderTime:
    """What the threads that held a lock did while others waited for it. Each is a sum of waiting."""

    running_ns: int = 0
    ready_ns: int = 0  # they had no CPU, or were stopped
    asleep_ns: int = 0
    handoff_ready_ns: int = 0  # nobody held it, and its next holder had been woken but had no CPU


@dataclass(slots=True, kw_only=True)
class StarvedHolder:
    """The waiting for a lock in which one holder could have run, but had no CPU or was stopped."""

    lock: int
    thread: int
    site: int  # where it mostly was
    cost_ns: int
    stopped: bool  # a holder's stops have a row of their own
    longest_ns: int  # that it was kept from running at once
    time: int  # when that began


@dataclass(slots=True, kw_only=True)
class LoopBlocks:
    """The callbacks that kept one event loop from running for long, and spent most of that at one place."""

    thread: int
    site: int
    count: int
    total_ns: int
    asleep_ns: int  # of that, the part in which the thread slept; for the rest it computed
    longest_ns: int
    time: int  # when the longest began
