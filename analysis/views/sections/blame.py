"""Groups and words the rows of blame, for the text report and for the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ....tracefile.kinds import Kind
from ... import stacks
from ...model import SEVERAL_THREADS, Basis, Blame, Cause, Lock, Run
from ...words import listed

MIN_NAMED_SHARE = 0.05  # of the waiting at one stack, for a holder to be named beside summed ones
_LockKey = TypeVar("_LockKey")


@dataclass(kw_only=True)
class BlameGroup(Generic[_LockKey]):
    """The waiting for a lock while its holders were in one piece of code."""

    lock: _LockKey
    code: str
    site: int  # of its greatest row
    wait_ns: int = 0
    estimated_ns: int = 0
    holders: Counter[str] = field(default_factory=Counter)  # the waiting, by each one's title
    waiters: Counter[str] = field(default_factory=Counter)


def group_blame(
    run: Run, titles: Sequence[str], lock_key: Callable[[Lock], _LockKey]
) -> list[BlameGroup[_LockKey]]:
    """Returns the groups, the greatest first. `titles` name the threads. Locks with one key count as one."""
    groups: dict[tuple[_LockKey, str], BlameGroup[_LockKey]] = {}
    codes: dict[tuple[Kind, int, Cause, Basis, bool], str] = {}
    for row in run.blame:
        lock = run.locks[row.lock]
        if lock.signal or lock.kind == Kind.IDLE:
            continue
        if (alike := (lock.kind, row.site, row.cause, row.basis, row.mixed)) not in codes:
            codes[alike] = _blamed_code(run, row)
        if (key := (lock_key(lock), codes[alike])) not in groups:
            groups[key] = BlameGroup(lock=key[0], code=key[1], site=row.site)
        group = groups[key]
        group.wait_ns += row.wait_ns
        group.estimated_ns += row.wait_ns * row.estimated
        group.waiters[titles[row.waiter]] += row.wait_ns
        if (holder := run.holder_name(row)) is not None:
            group.holders[holder if row.holder is None else titles[row.holder]] += row.wait_ns
    return sorted(groups.values(), key=lambda group: -group.wait_ns)


def _blamed_code(run: Run, blame: Blame) -> str:
    """Returns where the holder was, or why that is not known."""
    if blame.cause != Cause.HELD:
        return "(hand-off: nobody held it)" if blame.cause == Cause.HANDOFF else "(holder not seen)"
    if blame.mixed and not blame.site:
        return "(other stacks, summed)"
    if not run.sites[blame.site].frames:
        return "(holds too short to sample)" if run.locks[blame.lock].kind == Kind.GIL else "(no stack)"
    return "taken in " * (blame.basis == Basis.TAKEN) + stacks.place(run.sites[blame.site].frames)


def who_kept_whom(holders: Counter[str], waiters: Counter[str], lock: str) -> str:
    """Words one row of blame so that no thread seems to block itself."""
    others = listed((name for name, _ in waiters.most_common() if name not in holders), 3)
    if not holders:
        return f"{others} waited for {lock}"
    if holders.keys().isdisjoint(waiters):
        return f"{_holders(holders)} kept {others} from {lock}"
    who = _holders(holders) if len(holders) > 1 else f"the threads named {_holders(holders)}"
    return f"{who} kept one another{f', and {others},' if others else ''} from {lock}"


def _holders(costs: Counter[str]) -> str:
    """Names the holders, the costliest first. Summed ones can't be counted."""
    names = [name for name, _ in costs.most_common() if name != SEVERAL_THREADS]
    if SEVERAL_THREADS not in costs:
        return listed(names, 3)
    great = [name for name in names[:2] if costs[name] >= MIN_NAMED_SHARE * costs.total()]
    return listed([*great, "other threads"]) if great else "several threads"
