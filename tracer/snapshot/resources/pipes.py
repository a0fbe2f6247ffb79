"""Waits on pipes and FIFOs. The processes that have the other end can end them."""

from __future__ import annotations

import os

from ....tracefile.records import Need
from ....tracefile.resources import Resource
from ...process.host import OpenFile
from .calls import call_of
from .holders import access_of, find_holders, job_descriptors
from .waiter import Surroundings, Waiter, printable

_PATH_ARGUMENT = {"open": 0, "openat": 1, "openat2": 1}
_FIFO_OPENS = ("wait_for_partner", "fifo_open")  # the kernel's functions
_MAX_PATH_BYTES = 4096
_STREAMS = ("stdin", "stdout", "stderr")  # by descriptor


def need_of(process: Surroundings, file: OpenFile, *, writing: bool) -> Need:
    """Returns the need of a thread that waits to read or to write a pipe."""
    named = not file.link.startswith("pipe:")  # anyone may open it at any time
    other_end = os.O_RDONLY if writing else os.O_WRONLY, os.O_RDWR
    holders = find_holders(
        process, file, [file.link], lambda pid, number: access_of(process, pid, number, file) in other_end
    )
    resource = Resource.PIPE_ROOM if writing else Resource.PIPE_DATA
    name = printable(file.link) if named else f"pipe {file.inode}{_stream(process, file)}"
    return holders.need(resource, name, process.view.pid, inferred=named)


def _stream(process: Surroundings, file: OpenFile) -> str:
    """Returns words that say whose standard stream a pipe is, if anyone's. Its number tells a user little."""
    own = process.view.pid
    holders = job_descriptors(process).get(file.link, ())
    streams = [(pid != own, pid, number) for pid, number in holders if number < len(_STREAMS)]
    if not streams:
        return ""
    is_other, pid, number = min(streams)
    return f" (the {_STREAMS[number]} of pid {pid})" if is_other else f" (its {_STREAMS[number]})"


def find(waiter: Waiter) -> list[Need] | None:
    """Knows the threads that open a FIFO whose other end nobody has opened."""
    process, (name, arguments) = waiter.process, call_of(waiter.thread)
    if name not in _PATH_ARGUMENT:
        return None
    if not process.view.host.kernel_function(waiter.thread.task.tid).startswith(_FIFO_OPENS):
        return None
    path = process.memory.read_upto(arguments[_PATH_ARGUMENT[name]], _MAX_PATH_BYTES).partition(b"\0")[0]
    return [Need(Resource.SERVER, printable(os.fsdecode(path)) or "a FIFO")]
