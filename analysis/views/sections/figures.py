"""The report's tables: the GIL by thread, contended locks, blame, throws and stop-the-world pauses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ....tracefile.events import Flag, Type
from ....tracefile.kinds import Kind
from ....tracefile.levels import Level
from ...findings.gil_limit import limited_by_gil, runs_without_gil
from ...model import Lock, Run, RunProcess, RunThread
from ...naming import lock_phrase, own_name, python_processes, thread_title
from ...words import counted, duration, listed, percent
from ..pauses import cause, pauses
from .blame import group_blame, who_kept_whom
from .waits import holders_sentence
from .watched import several_processes
from .writer import SectionWriter

MAX_PROCESSES = 4  # with more, there is one row for each process
MAX_ROWS = 10
MAX_THROWS = 5


def write_gil(writer: SectionWriter, run: Run) -> None:
    processes = [p for p in python_processes(run.processes) if not p.problem and p.covered_ns[Level.WAITS]]
    threads: dict[int, list[RunThread]] = defaultdict(list)
    for thread in run.threads:
        if thread.python or thread.gil_acquisitions or thread.gil_wait_ns:
            threads[thread.process].append(thread)
    processes.sort(key=lambda p: (-sum(t.gil_wait_ns or 0 for t in threads[p.id]), p.id))
    if len(processes) > MAX_PROCESSES:
        writer.heading("The GIL, by process")
        rows = [
            [
                p.label,
                str(len(threads[p.id])),
                _share(p.gil_utilization),
                _share(p.gil_contention),
                limited_by_gil(p) or "-",
            ]
            for p in processes[: writer.max_rows]
        ]
        writer.table(["process", "threads", "held", "waited for", "limited by it"], rows)
        _more(writer, len(processes) - writer.max_rows, "process", "processes")
        processes = processes[:1]
    for process in processes:
        writer.heading(f"The GIL in {process.label}" if several_processes(run) else "The GIL")
        writer.prose(_gil_sentence(run, process))
        if not runs_without_gil(run, process):
            _thread_table(writer, process, threads[process.id])


def _gil_sentence(run: Run, process: RunProcess) -> str:
    if runs_without_gil(run, process):
        return "This process is free-threaded, and not limited by the GIL."
    held, waited = process.gil_utilization, process.gil_contention
    facts = []
    if held is not None:
        about = "an estimated " if _is_sampled(process, Level.GIL) else ""
        facts.append(f"it was held {about}{percent(held)} of the time")
    if waited is not None:
        about = "an estimated " * any(lock.summed_waits for lock in run.locks if lock.process == process.id)
        facts.append(f"some thread was waiting for it {about}{percent(waited)} of the time")
    opening = {
        "yes": "This process is limited by the GIL",
        "partly": "This process is limited by the GIL only part of the time",
        "no": "This process is not limited by the GIL",
        None: "Waits for the GIL were not measured",
    }[limited_by_gil(process)]
    return f"{opening}: {', and '.join(facts)}." if facts else f"{opening}."


def _is_sampled(process: RunProcess, level: Level) -> bool:
    return 0 < process.covered_share(level) < 0.98


def _thread_table(writer: SectionWriter, process: RunProcess, threads: Sequence[RunThread]) -> None:
    sampled = _is_sampled(process, Level.GIL)
    scale, about = (1 / process.covered_share(Level.GIL), "~") if sampled else (1.0, "")

    def row(name: str, some: Sequence[RunThread]) -> list[str]:
        takes, held, ensures, gil_wait, lock_wait = (
            None if any(getattr(t, field) is None for t in some) else sum(getattr(t, field) for t in some)
            for field in (
                "gil_acquisitions",
                "gil_hold_ns",
                "gilstate_ensures",
                "gil_wait_ns",
                "lock_wait_ns",
            )
        )
        return [
            name,
            str(some[0].tid) if len(some) == 1 else "",
            "-" if takes is None else f"{about}{takes * scale:,.0f}",
            "-" if held is None else f"{about}{duration(held * scale)}",
            _time(gil_wait),
            _time(lock_wait),
            "-" if ensures is None else f"{about}{ensures * scale:,.0f}",
        ]

    ranked = sorted(threads, key=lambda t: -((t.gil_hold_ns or 0) * scale + (t.gil_wait_ns or 0)))
    cut = len(ranked) if len(ranked) <= writer.max_rows + 1 else writer.max_rows
    rows = [row(own_name(process, thread), [thread]) for thread in ranked[:cut]]
    if rest := ranked[cut:]:
        rows.append(row(f"{len(rest):,} more threads", rest))
    head = ["thread", "tid", "took it", "held it", "waited for it", "waited for locks", "PyGILState_Ensure"]
    columns = len(head) - (not any(thread.gilstate_ensures for thread in threads))
    if rows:
        writer.table(head[:columns], [cells[:columns] for cells in rows])
    if sampled:
        writer.prose(
            f"~ estimated from the {percent(1 / scale)} of the time in which holds were watched", "dim"
        )


def write_locks(writer: SectionWriter, run: Run) -> None:
    locks = [k for k in run.locks if k.contended and not k.signal and k.kind.traits.is_lock]
    if not locks:
        return
    locks.sort(key=lambda lock: -lock.wait_ns)
    writer.heading("Most contended locks")
    rows = [
        [
            _lock(run, lock),
            f"{lock.contended:,}",
            _time(lock.wait_ns),
            *("~" * bool(lock.summed_waits) + _time(each) for each in (lock.wait_p50_ns, lock.wait_p99_ns)),
            _time(lock.wait_max_ns),
        ]
        for lock in locks[:MAX_ROWS]
    ]
    writer.table(["lock", "waits", "total", "p50", "p99", "max"], rows)
    _more(writer, len(locks) - MAX_ROWS, "lock")


def write_blame(writer: SectionWriter, run: Run) -> None:
    titles = [thread_title(run.processes[t.process], t.name, t.tid) for t in run.threads]
    groups = group_blame(run, titles, lambda lock: "the GIL" if lock.kind == Kind.GIL else lock_phrase(lock))
    everything = sum(group.wait_ns for group in groups)
    if not everything:
        return
    writer.heading("Who made whom wait")
    shown = [group for group in groups[:MAX_ROWS] if group.wait_ns >= everything / 200]
    for group in shown:
        share = group.estimated_ns / group.wait_ns
        doubt = "" if share < 0.05 else " (estimated)" if share > 0.95 else f" ({percent(share)} estimated)"
        figure = f"{duration(group.wait_ns):>8} {percent(group.wait_ns / everything):>4}  "
        writer.line(figure, (group.code, "bold"), (doubt, "dim"), indent=2)
        writer.prose(who_kept_whom(group.holders, group.waiters, group.lock), "dim", indent=17)
    if rest := everything - sum(group.wait_ns for group in shown):
        writer.line((f"{duration(rest):>8} {percent(rest / everything):>4}  all the rest", "dim"), indent=2)
    worst = max((lock for lock in run.locks if not lock.signal), key=lambda lock: lock.wait_ns)
    if sentence := holders_sentence(worst):
        writer.prose(sentence)
    if any(blame.summed for blame in run.blame):
        writer.prose(
            "There were too many waiters and holders to list each pair, so the holders and stacks that cost "
            "the least are summed.",
            "dim",
        )


def write_throws(writer: SectionWriter, run: Run) -> None:
    throws = sorted(
        (event for event in run.rare_events if event.type == Type.THROW), key=lambda event: -event.count
    )
    if not throws and not any(header.throws for header in run.headers):
        return
    writer.heading("C++ throws")
    if not throws:
        writer.prose("None was seen.")
    limit = len(throws) if writer.full_stacks else MAX_THROWS
    for event in throws[:limit]:
        site = run.sites[event.site]
        gil = "with" if event.flags & Flag.HOLDS_GIL else "without"
        held = f", holding {listed(lock_phrase(run.locks[h.lock]) for h in event.held)}" if event.held else ""
        thread = run.threads[event.thread].name
        how = f" thrown {counted(event.count, 'time')} on {thread}, {gil} the GIL{held}:"
        writer.line((site.text or "an unknown type", "bold"), how, indent=2)
        writer.stack(site.frames, cut=site.cut)
    _more(writer, len(throws) - limit, "throw site")


def write_pauses(writer: SectionWriter, run: Run) -> None:
    stops = pauses(run)
    if not stops:
        return
    writer.heading("Stop-the-world pauses")
    rows = [
        [
            cause(run.sites[pause.site]),
            run.threads[pause.thread].name,
            f"{pause.count:,}",
            duration(pause.total_ns),
            duration(pause.longest_ns),
        ]
        for pause in stops[: writer.max_rows]
    ]
    writer.table(["cause", "thread", "pauses", "total", "max"], rows, left=(0, 1))
    _more(writer, len(stops) - writer.max_rows, "cause")


def _lock(run: Run, lock: Lock) -> str:
    name = lock_phrase(lock).removeprefix("the ")
    return f"{name} in {run.processes[lock.process].label}" if several_processes(run) else name


def _more(writer: SectionWriter, number: int, noun: str, plural: str = "") -> None:
    if number > 0:
        writer.prose(
            f"… and {counted(number, f'more {noun}', plural and f'more {plural}')}{writer.see_also}", "dim"
        )


def _time(ns: int | None) -> str:
    return "-" if ns is None else duration(ns)


def _share(share: float | None) -> str:
    return "-" if share is None else percent(share)
