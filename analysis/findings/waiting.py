"""Weighs and words the places where threads waited, and finds the one that limits the job, if any does."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from ...tracefile.kinds import Kind
from ...tracefile.records import Frame
from ...tracefile.resources import Resource
from .. import stacks
from ..model import Run
from ..naming import thread_phrase
from ..wait_model import Ender, WaitPlace
from ..words import listed, percent

# A thread that waits for these has chosen to pause, or has handed its work to others.
DELIBERATE = (
    Resource.TIME,
    Resource.SIGNAL,
    Resource.CHILD,
    Resource.FUTURE,
    Resource.QUEUE_DONE,
    Resource.TASK,
)
# What is outside the job can end these. Any other wait that nobody ends only polls.
_FROM_OUTSIDE = (
    Resource.SOCKET_DATA,
    Resource.SOCKET_ROOM,
    Resource.SERVER,
    Resource.FILE_LOCK,
    Resource.OTHER,
)
_LIMITING_SHARE = 0.5  # of the time in which the waiters had work
_MIN_SPAN_SHARE = 0.25  # of the period, from the first wait to the last
_MIN_TOTAL_NS = 500_000_000
_MIN_WAITS = 4  # with fewer, nothing shows that it makes progress


@dataclass(frozen=True, slots=True)
class Waits:
    """Places of one process that are told as one. The greatest comes first."""

    places: Sequence[WaitPlace]

    @property
    def main(self) -> WaitPlace:
        return self.places[0]

    @property
    def total_ns(self) -> int:
        return sum(place.total_ns for place in self.places)

    @property
    def count(self) -> int:
        return sum(place.count for place in self.places)

    @property
    def threads(self) -> list[int]:
        return list(dict.fromkeys(thread for place in self.places for thread in place.threads))

    @property
    def span(self) -> tuple[int, int]:
        return min(place.first for place in self.places), max(place.last for place in self.places)

    def share(self, run: Run) -> float:
        """Returns their share of the time in which their threads had work, from first wait to last."""
        (first, last), busy = self.span, 0
        if self.main.tasks:  # their thread runs other tasks meanwhile, so this is of the time itself
            return min(1.0, self.total_ns / max(1, last - first))
        for thread in (run.threads[id] for id in self.threads):
            not_idle = thread.end - thread.start - (thread.idle_ns or 0)
            busy += max(0, min(not_idle, min(thread.end, last) - max(thread.start, first)))
        return min(1.0, self.total_ns / max(1, busy))

    def enders(self, run: Run) -> list[list[Ender]]:
        """Returns who was waited for, grouped across processes by what they did. The greatest comes first."""
        groups: dict[Hashable, list[Ender]] = defaultdict(list)
        for ender in (ender for place in self.places for ender in place.ended_by):
            frame = own_frame(run, ender.site)
            groups[ender.asleep, frame and (frame.function, frame.file)].append(ender)
        ranked = (sorted(group, key=lambda ender: -ender.total_ns) for group in groups.values())
        return sorted(ranked, key=lambda group: -ended_ns(group))


def grouped(keyed: Iterable[tuple[Hashable, WaitPlace]]) -> list[Waits]:
    """Returns one Waits for the places of each process with each key, the greatest first."""
    groups: dict[Hashable, list[WaitPlace]] = defaultdict(list)
    for key, place in keyed:
        groups[place.process, key].append(place)
    return sorted(map(Waits, groups.values()), key=lambda waits: -waits.total_ns)


def ended_ns(enders: Iterable[Ender]) -> int:
    return sum(ender.total_ns for ender in enders)


def is_deliberate(place: WaitPlace) -> bool:
    """Returns whether the waiter has chosen to pause, or has handed its work to others."""
    # A task that waits for an event is told of no ender, and has mostly asked another task for its result.
    return place.resource in DELIBERATE or (bool(place.tasks) and not place.ended_by)


def inside_work(run: Run) -> list[WaitPlace]:
    """Returns the places where threads waited in the middle of their work, for anything but a GIL."""
    known = (place for place in run.waits if run.headers[run.processes[place.process].trace].tells_purposes)
    return [p for p in known if not p.for_work and (p.lock is None or run.locks[p.lock].kind != Kind.GIL)]


def own_frame(run: Run, site: int) -> Frame | None:
    """Returns the innermost frame of a site that a user can change."""
    return stacks.own_frame(run.sites[site].frames)


def where(run: Run, site: int) -> str:
    """Returns " in" and a site's own frame, or "" if its stack was not seen."""
    frame = own_frame(run, site)
    return f" in {stacks.label(frame)}" if frame else ""


def who(run: Run, threads: Iterable[int], tasks: Iterable[str] = ()) -> tuple[str, bool]:
    """Returns the names of some threads, or of their tasks, and whether there are several."""
    titles = Counter(thread_phrase(run, run.threads[id]) for id in dict.fromkeys(threads))
    alike = [f"{count:,} threads named {title}" if count > 1 else title for title, count in titles.items()]
    names = list(dict.fromkeys(tasks))
    return listed(names or alike, 3), (len(names) or titles.total()) > 1


def meanwhile(run: Run, enders: Sequence[Ender]) -> str:
    """Says what some who were waited for did, as in "worker ran in decode (job.py:12)"."""
    threads = (thread for ender in enders for thread in ender.threads)
    names, _ = who(run, threads, (task for ender in enders for task in ender.tasks))
    first = enders[0]
    need = run.sites[first.site].need
    if first.tasks or not (first.asleep or first.site):
        action = "held it" if first.tasks else "ran"
    elif not first.asleep:
        action = "ran"
    else:
        action = "slept" if need is None or need.resource is Resource.TIME else f"waited for {need.name}"
    return f"{names} {action}{where(run, first.site)}"


def limiting_waits(run: Run) -> Waits | None:
    """Returns the waits at one line of the user's code that take most of their process's time, if any do."""
    lines = ((own_frame(run, place.site), place) for place in inside_work(run) if not is_deliberate(place))
    for waits in grouped((frame, place) for frame, place in lines if frame and stacks.is_users(frame)):
        first, last = waits.span
        if (
            waits.total_ns >= _MIN_TOTAL_NS
            and waits.count >= _MIN_WAITS
            and last - first >= _MIN_SPAN_SHARE * (run.duration_ns - run.start)
            and waits.share(run) >= _LIMITING_SHARE
            and _is_answered(waits)
            and waits.total_ns >= 2 * _others_running_ns(run, waits)
        ):
            return waits
    return None


def _is_answered(waits: Waits) -> bool:
    if waits.main.resource in _FROM_OUTSIDE or waits.main.lock is not None:
        return True
    return 2 * sum(ended_ns(place.ended_by) for place in waits.places) >= waits.total_ns


def _others_running_ns(run: Run, waits: Waits) -> int:
    """Returns for how long the process's Python threads ran that neither waited there nor were waited for."""
    involved = {
        *waits.threads,
        *(t for place in waits.places for ender in place.ended_by for t in ender.threads),
    }
    others = (t for t in run.threads if t.process == waits.main.process and t.python and t.id not in involved)
    return sum(thread.running_ns or 0 for thread in others)


def explain(run: Run, waits: Waits) -> str:
    """Returns two sentences: who waits for what and where, and what is done meanwhile."""
    names, several = who(run, waits.threads, waits.main.tasks)
    share = f"{percent(waits.share(run))} of {'their' if several else 'its'} time"
    share = f"{percent(waits.share(run))} of the time" if waits.main.tasks else share
    text = (
        f"{names} {'wait' if several else 'waits'}{where(run, waits.main.site)} for {waits.main.on}, {share}."
    )
    enders = waits.enders(run)
    if 2 * sum(map(ended_ns, enders)) < waits.total_ns:
        return f"{text} Nothing in the job was seen to end most of that."
    part = percent(min(1, ended_ns(enders[0]) / waits.total_ns))
    return f"{text} For {part} of that, {meanwhile(run, enders[0])}."
