"""The report's sections on waiting: where threads waited and for whom, and where each thread's time went."""

from __future__ import annotations

from collections.abc import Sequence

from ...findings.waiting import Waits, ended_ns, inside_work, is_deliberate, meanwhile, where, who
from ...model import Lock, Run, RunThread
from ...naming import lock_phrase
from ...wait_model import WaitPlace
from ...words import counted, duration, percent
from .writer import SectionWriter

MAX_PLACES = 6
MAX_DELIBERATE_PLACES = 3
_MIN_SHARE = 0.01  # of the period, for a place to be listed
_MIN_ENDER_SHARE = 0.1  # of a place's waiting
_MAX_ENDERS = 2
_STATES = {
    "running": "running_ns",
    "no CPU": "ready_ns",
    "GIL": "gil_wait_ns",
    "locks": "lock_wait_ns",
    "other waits": "other_wait_ns",
    "idle": "idle_ns",
}


def notable_places(run: Run) -> list[WaitPlace]:
    """Returns the places to list. Sleeps and waits for work that was handed over come after the others."""
    places = [p for p in inside_work(run) if p.total_ns >= _MIN_SHARE * (run.duration_ns - run.start)]
    forced = [place for place in places if not is_deliberate(place)]
    return forced[:MAX_PLACES] + [place for place in places if is_deliberate(place)][:MAX_DELIBERATE_PLACES]


def write_places(writer: SectionWriter, run: Run) -> None:
    if not (places := notable_places(run)):
        return
    writer.heading("Where threads waited inside their work")
    for place in places:
        writer.line(
            f"{'~' * place.sampled + duration(place.total_ns):>9}  ", (title(run, place), "bold"), indent=1
        )
        for sentence in details(run, place):
            writer.prose(sentence, "dim", indent=12)


def title(run: Run, place: WaitPlace) -> str:
    """Returns what a place waits for and where, as in "for a pipe in train (job.py:31)"."""
    at = where(run, place.site)
    return f"{at.strip()}, for {place.on}" if at else f"for {place.on}"


def details(run: Run, place: WaitPlace) -> list[str]:
    """Returns lines on who waited at a place, and on what those did who were waited for."""
    names, _ = who(run, place.threads, place.tasks)
    longest = f", the longest {duration(place.max_ns)}" * (place.count > 1 and not place.sampled)
    how_many = ("at least " if place.tasks else "about ") * place.sampled
    lines = [f"{names}: {how_many}{counted(place.count, 'wait')}{longest}"]
    for group in Waits([place]).enders(run)[:_MAX_ENDERS]:
        if (share := ended_ns(group) / place.total_ns) >= _MIN_ENDER_SHARE:
            lines.append(f"for {percent(min(1, share))} of it, {meanwhile(run, group)}")
    return lines


def write_thread_times(writer: SectionWriter, run: Run) -> None:
    threads = [thread for thread in run.threads if thread.running_ns is not None and _watched_ns([thread])]
    if not threads:
        return
    threads.sort(key=lambda thread: (thread.idle_ns or 0) - _watched_ns([thread]))
    cut = len(threads) if len(threads) <= writer.max_rows + 1 else writer.max_rows
    groups = [(who(run, [thread.id])[0], [thread]) for thread in threads[:cut]]
    groups += [(f"{len(threads) - cut:,} more threads", threads[cut:])] * (cut < len(threads))
    shares = [_shares(some) for _, some in groups]
    shown = [name for name in shares[0] if name == "running" or any(row[name] >= 0.005 for row in shares)]
    writer.heading("Where each thread's time went")
    writer.table(
        ["thread", "watched", *shown],
        [
            [name, duration(_watched_ns(some)), *(percent(row[state]) for state in shown)]
            for (name, some), row in zip(groups, shares, strict=True)
        ],
    )


def _watched_ns(threads: Sequence[RunThread]) -> int:
    return sum(getattr(thread, field) or 0 for thread in threads for field in _STATES.values())


def _shares(threads: Sequence[RunThread]) -> dict[str, float]:
    watched = _watched_ns(threads)
    shares = {name: sum(getattr(t, field) or 0 for t in threads) / watched for name, field in _STATES.items()}
    stopped = sum(thread.stopped_ns for thread in threads) / watched
    return shares | {"no CPU": shares["no CPU"] - stopped, "stopped": stopped}


def locks_are_negligible(run: Run) -> bool:
    """Returns whether other waits are worth listing, and those for the GIL and for locks are not."""
    waited_ns = sum(lock.wait_ns for lock in run.locks if not lock.signal)
    places = [place for place in notable_places(run) if not is_deliberate(place)]
    return bool(places) and waited_ns < _MIN_SHARE * sum(place.total_ns for place in places)


def holders_sentence(lock: Lock) -> str | None:
    """Says what a lock's holders did while others waited, or returns None if they only ran."""
    time, recorded_ns = lock.holder_time, lock.wait_ns - lock.summed_ns
    if time is None or time.ready_ns + time.asleep_ns + time.handoff_ready_ns <= lock.wait_ns / 10:
        return None
    parts = {
        "its holder ran": time.running_ns,
        "its holder had no CPU": time.ready_ns,
        "its holder slept": time.asleep_ns,
        "it was free, but its next holder had no CPU": time.handoff_ready_ns,
    }
    told = (
        f"{what} for {percent(min(1, ns / recorded_ns))}"
        for what, ns in parts.items()
        if ns >= recorded_ns / 50
    )
    return f"Of the waiting for {lock_phrase(lock)}, by samples: {'; '.join(told)}."
