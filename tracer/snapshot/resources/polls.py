"""Reads which descriptors a thread watches in poll, select, epoll_wait or one of their kin."""

from __future__ import annotations

import select
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ...process.memory import Memory
from .calls import as_int, call_of
from .holders import info_of
from .waiter import Waiter

EPOLLS = ("epoll_wait", "epoll_pwait", "epoll_pwait2")
_MAX_READ_DESCRIPTORS = 1 << 16
_POLLFD = struct.Struct("<iH2x")
_READING = select.POLLIN | select.POLLRDNORM
_WRITING = select.POLLOUT | select.POLLWRNORM


class Watch(NamedTuple):
    """One descriptor that a thread waits on. With neither direction, it waits for an error or a hang-up."""

    descriptor: int
    reading: bool = False
    writing: bool = False
    inode: int | None = None  # epoll goes on watching a file after the descriptor has come to mean another


def watches_of(waiter: Waiter) -> Iterator[Watch] | None:
    """Returns what a thread polls, or None if it is in no such call. The iterator may raise Unreadable."""
    process, (name, arguments) = waiter.process, call_of(waiter.thread)
    if name in ("poll", "ppoll"):
        return _polled(process.memory, arguments[0], as_int(arguments[1]))
    if name in ("select", "pselect6"):
        return _selected(process.memory, as_int(arguments[0]), arguments[1:4])
    if name in EPOLLS:
        return _in_epoll(waiter, as_int(arguments[0]))
    return None


def _polled(memory: Memory, address: int, count: int) -> Iterator[Watch]:
    array = memory.read(address, _bounded(count) * _POLLFD.size)
    for descriptor, events in _POLLFD.iter_unpack(array):
        if descriptor >= 0:
            yield Watch(descriptor, reading=bool(events & _READING), writing=bool(events & _WRITING))
    if count > _MAX_READ_DESCRIPTORS:
        yield Watch(-1)  # stands for those that were not read


def _selected(memory: Memory, count: int, sets: tuple[int, ...]) -> Iterator[Watch]:
    size = (_bounded(count) + 7) // 8
    reading, writing, failing = (int.from_bytes(memory.read(at, size), "little") if at else 0 for at in sets)
    left = (reading | writing | failing) & ((1 << _bounded(count)) - 1)
    while left:
        bit = left & -left
        yield Watch(bit.bit_length() - 1, reading=bool(reading & bit), writing=bool(writing & bit))
        left ^= bit
    if count > _MAX_READ_DESCRIPTORS:
        yield Watch(-1)


def _in_epoll(waiter: Waiter, epoll: int) -> Iterator[Watch]:
    for descriptor, events, inode in info_of(waiter.process, waiter.process.view.pid, epoll).watches():
        # An edge-triggered set asks for room all the time, so there it doesn't show that the file is full.
        writing = bool(events & _WRITING) and not events & select.EPOLLET
        yield Watch(descriptor, reading=bool(events & _READING), writing=writing, inode=inode)


def _bounded(count: int) -> int:
    return max(0, min(count, _MAX_READ_DESCRIPTORS))
