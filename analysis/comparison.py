"""Compares two reports: which findings have gone or are new, and which waits have changed.

Waits are matched by what they are for and by the function that they are in, since an edit moves lines. The
runs may differ in length, so each wait is given for one second of the time that its run was watched.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ..tracefile.levels import Level
from . import stacks
from .findings import Finding
from .model import Run
from .report import Report
from .wait_model import WaitPlace

# In what a wait is for: an address, a line, a pid, a pipe's or a port's number, or a count of locks.
_CHANGEABLE = re.compile(r"0x[0-9a-f]+|(?<![\w.])\d[\d,]*(?![\w.])| \([\d,]+ locks\)")
_Key = tuple[str, str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitChange:
    """The waiting at one place in both runs, as the seconds waited in each second that was watched."""

    on: str
    place: str  # with its line in the later run, if it is there
    before: float
    after: float

    @property
    def change(self) -> float:
        return self.after - self.before


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    before: Report
    after: Report
    gone: list[Finding]
    new: list[Finding]
    remaining: list[Finding]  # as the later run has them
    waits: list[WaitChange]  # inside work, with the greatest change first
    caveats: list[str]


def compare(before: Report, after: Report) -> Comparison:
    earlier, later = ({id for each in report.findings for id in _ids(each)} for report in (before, after))
    has_waits = all(_watched_ns(report.run) for report in (before, after))
    return Comparison(
        before=before,
        after=after,
        gone=[finding for finding in before.findings if later.isdisjoint(_ids(finding))],
        new=[finding for finding in after.findings if earlier.isdisjoint(_ids(finding))],
        remaining=[finding for finding in after.findings if not earlier.isdisjoint(_ids(finding))],
        waits=_wait_changes(before.run, after.run) if has_waits else [],
        caveats=list(_caveats(before.run, after.run)),
    )


def _ids(finding: Finding) -> tuple[str, ...]:
    return finding.id, *finding.merged_ids


def _watched_ns(run: Run) -> int:
    return run.watched_ns if run.coverage else 0


def _wait_changes(before: Run, after: Run) -> list[WaitChange]:
    names: dict[_Key, tuple[str, str]] = {}
    earlier, later = Counter[_Key](), Counter[_Key]()
    for run, totals in (before, earlier), (after, later):
        for place in reversed(run.waits):  # so that the greatest one names its row
            if not place.for_work:
                key, names[key] = _identify(run, place)
                totals[key] += place.total_ns
    changes = (
        WaitChange(
            on=on, place=place, before=earlier[key] / before.watched_ns, after=later[key] / after.watched_ns
        )
        for key, (on, place) in names.items()
    )
    return sorted(changes, key=lambda each: (-abs(each.change), each.place, each.on))


def _identify(run: Run, place: WaitPlace) -> tuple[_Key, tuple[str, str]]:
    """Returns what a place has in common with itself in another run, and its words."""
    frame = stacks.own_frame(run.sites[place.site].frames)
    function, file = (frame.function, (frame.file or "").rpartition("/")[2]) if frame else ("", "")
    return (_CHANGEABLE.sub("", place.on), function, file), (place.on, stacks.label(frame) if frame else "")


def _caveats(before: Run, after: Run) -> Iterator[str]:
    """Yields the reasons why a difference may come from the watching, and not from the program."""
    for name, run, other, what in (("later", after, before, "gone"), ("earlier", before, after, "new")):
        doubt = f"so a finding may only seem to be {what}."
        if not _watched_ns(run) and _watched_ns(other):
            yield f"The {name} trace {'is a dump' if _is_dump(run) else 'has no watched time'}, {doubt}"
        elif _lock_share(run) < _lock_share(other) / 2:
            yield f"The {name} trace watched lock holds for less of its time, {doubt}"
        if run.lost_events or not run.complete or any(process.problem for process in run.processes):
            yield f"The {name} trace is not whole, or a process in it was not probed, {doubt}"
    if without_totals := [run for run in (before, after) if not _watched_ns(run)]:
        which = "A dump" if all(map(_is_dump, without_totals)) else "A trace with no watched time"
        yield f"{which} has no totals, so waits are not compared."
    elif len({all(header.scheduler for header in run.headers) for run in (before, after)}) > 1:
        yield "Only one of the traces has sleeps and waits for I/O, so those can't be compared."


def _is_dump(run: Run) -> bool:
    return all(header.level is None for header in run.headers)


def _lock_share(run: Run) -> float:
    return max((process.covered_share(Level.LOCKS) for process in run.processes), default=0.0)
