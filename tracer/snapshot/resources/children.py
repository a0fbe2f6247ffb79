"""Waits for the end of a child process, or of any process through a pidfd."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ....tracefile.records import Need, Releaser
from ....tracefile.resources import Resource, Scope
from .calls import as_int, call_of
from .holders import info_of, job_pids
from .waiter import Surroundings, Waiter, printable

_P_PIDFD = 3
_PID, _GROUP = 0, 1  # the places in a pair of Host.namespace_ids


def find(waiter: Waiter) -> list[Need] | None:
    """Knows the threads that are in wait4 or waitid."""
    process, (name, arguments) = waiter.process, call_of(waiter.thread)
    if name == "waitid":
        by, number = as_int(arguments[0]), as_int(arguments[1])
    elif name == "wait4":
        number = as_int(arguments[0])
        by, number = os.P_PID if number > 0 else os.P_ALL if number == -1 else os.P_PGID, abs(number)
    else:
        return None
    if by == _P_PIDFD:
        return [need_of_pidfd(process, number)]
    children = process.once("children", lambda: _children(process))
    if by == os.P_PID:
        return [_need(process, [pid for pid, ids in children.items() if ids[_PID] == number], "a child")]
    if by == os.P_PGID:
        group = number or next((ids[_GROUP] for ids in _own_ids(process)[-1:]), 0)
        children = {pid: ids for pid, ids in children.items() if ids[_GROUP] == group}
    # Another thread could start one more child.
    return [_need(process, list(children), "any child", inferred=len(process.threads) > 1)]


def need_of_pidfd(process: Surroundings, descriptor: int) -> Need:
    pid = info_of(process, process.view.pid, descriptor).number("Pid") or 0
    return _need(process, [pid] if pid > 0 else [], "a process")


def _own_ids(process: Surroundings) -> list[tuple[int, int]]:
    return process.once("namespace ids", lambda: process.view.host.namespace_ids(process.view.pid))


def _children(process: Surroundings) -> dict[int, tuple[int, int]]:
    """Returns each child's pid and process group as its parent knows them, by the pid that we know."""
    depth, parent = len(_own_ids(process)), process.view.pid
    host = process.view.host
    everyone = process.job.shared("relations", lambda: host.relations(host.pids()))
    pids = [pid for pid, relations in everyone.items() if relations.parent == parent]
    ids = {pid: host.namespace_ids(pid) for pid in pids}
    return {pid: levels[depth - 1] for pid, levels in ids.items() if 0 < depth <= len(levels)}


def _need(process: Surroundings, pids: Sequence[int], vague_name: str, *, inferred: bool = False) -> Need:
    name = vague_name
    if len(pids) == 1:
        name = f"{printable(process.view.host.process_name(pids[0])) or 'a process'} (pid {pids[0]})"
    scope = Scope.NOBODY if pids and job_pids(process).issuperset(pids) else Scope.OUTSIDE
    return Need(Resource.CHILD, name, scope, tuple(map(Releaser, pids)), inferred=inferred)
