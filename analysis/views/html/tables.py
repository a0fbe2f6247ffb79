"""The page's tables of waits, locks and blame. They are longer than the text report's, and have stacks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from ... import stacks
from ...findings.waiting import Waits, ended_ns, meanwhile, own_frame, who
from ...model import Lock, Run
from ...naming import lock_phrase, thread_phrase
from ...wait_model import WaitPlace
from ...words import duration, percent
from ..lanes.choice import has_timeline
from ..sections.blame import BlameGroup, group_blame, who_kept_whom
from ..sections.watched import several_processes
from . import markup
from .markup import Markup, table, tag

MAX_ROWS = 1000
_MAX_STACKS = 100  # in each table
_Row = TypeVar("_Row")


def _section(
    title: str,
    head: Sequence[str],
    rows: Sequence[_Row],
    cells: Callable[[int, _Row], list[str]],
    left: Collection[int],
) -> list[Markup]:
    if not rows:
        return []
    shown = [cells(number, row) for number, row in enumerate(rows[:MAX_ROWS])]
    rest = [tag("p.faint", f"The {len(rows) - MAX_ROWS:,} smallest are not on this page.")] * (
        len(rows) > MAX_ROWS
    )
    return [tag("h2", title), table(head, shown, left), *rest]


def _with_stack(run: Run, text: str, site: int, number: int) -> str:
    if number >= _MAX_STACKS or not run.sites[site].frames:
        return text
    return tag("details", tag("summary", text), markup.stack(run.sites[site].frames, cut=run.sites[site].cut))


def places(run: Run) -> list[Markup]:
    def cells(number: int, place: WaitPlace) -> list[str]:
        frame, enders = own_frame(run, place.site), Waits([place]).enders(run)
        share = percent(min(1, ended_ns(enders[0]) / max(place.total_ns, 1))) if enders else ""
        return [
            "~" * place.sampled + duration(place.total_ns),
            "~" * place.sampled + f"{place.count:,}",
            duration(place.max_ns),
            _with_stack(run, stacks.label(frame) if frame else "(no stack)", place.site, number),
            place.on + " (waiting for work)" * place.for_work,
            who(run, place.threads, place.tasks)[0],
            f"for {share} of it, {meanwhile(run, enders[0])}" if enders else "",
        ]

    head = "total", "waits", "longest", "where", "for", "who", "meanwhile"
    return _section(
        "Every place where threads waited",
        head,
        sorted(run.waits, key=lambda p: p.for_work),
        cells,
        (3, 4, 5, 6),
    )


def lock_name(run: Run, lock: Lock, *, in_sentence: bool = False) -> str:
    name = lock_phrase(lock) if in_sentence else lock.name
    return f"{name} in {run.processes[lock.process].label}" if several_processes(run) else name


def locks(run: Run) -> list[Markup]:
    def cells(_: int, lock: Lock) -> list[str]:
        about = "~" * bool(lock.summed_waits)
        return [
            lock_name(run, lock),
            f"{lock.contended:,}",
            duration(lock.wait_ns),
            *(about + duration(each or 0) for each in (lock.wait_p50_ns, lock.wait_p99_ns)),
            duration(lock.wait_max_ns or 0),
            tag("button.scripted", "List its waits", data_lock=lock.id) if has_timeline(run) else "",
        ]

    contended = [
        lock for lock in run.locks if lock.contended and not lock.signal and lock.kind.traits.is_lock
    ]
    contended.sort(key=lambda lock: -lock.wait_ns)
    return _section(
        "Most contended locks", ("lock", "waits", "total", "p50", "p99", "max", ""), contended, cells, (0, 6)
    )


def blame(run: Run) -> list[Markup]:
    titles = [thread_phrase(run, thread) for thread in run.threads]
    groups = [group for group in group_blame(run, titles, lambda lock: lock.id) if group.wait_ns]
    everything = sum(group.wait_ns for group in groups)

    def cells(number: int, group: BlameGroup[int]) -> list[str]:
        lock = lock_name(run, run.locks[group.lock], in_sentence=True)
        return [
            duration(group.wait_ns),
            percent(group.wait_ns / everything),
            percent(group.estimated_ns / group.wait_ns) if group.estimated_ns else "",
            _with_stack(run, group.code, group.site, number),
            who_kept_whom(group.holders, group.waiters, lock),
        ]

    head = "waiting", "share", "estimated", "what the holder did", "who"
    return _section("Who made whom wait", head, groups, cells, (3, 4))
