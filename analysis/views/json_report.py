"""The report for scripts. Keys may be added, but never renamed. A figure that wasn't measured is null."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from typing import IO, Any

from ...tracefile.events import Flag, Type
from ...tracefile.records import Frame
from ..comparison import Comparison
from ..findings import Finding
from ..findings.describe import holder_name
from ..findings.waits.chains import main_link
from ..findings.waits.graph import Node
from ..findings.waits.links import is_join
from ..model import Run, RunProcess, RunThread, RunThreadState
from ..report import Report
from ..wait_model import Ender, WaitPlace
from .pauses import pauses
from .sections.tasks import task_rows, tasks_left_out

SCHEMA = 1
_MAX_INDENTED_ROWS = 20_000  # in all tables together
Json = dict[str, Any]


def to_json(report: Report) -> Json:
    """Returns the report for json.dump, whose ensure_ascii keeps names from acting on a terminal."""
    run = report.run
    last = {snapshot.process: snapshot for snapshot in run.snapshots}
    states = {state.thread: state for snapshot in last.values() for state in snapshot.threads}
    nodes = {node.thread.id: node for graph in report.moments.last for node in graph.nodes}

    @cache
    def stack(site: int) -> list[Json]:
        return _stack(run.sites[site].frames)

    return {
        "schema": SCHEMA,
        "verdict": asdict(report.verdict),
        "duration_ns": run.duration_ns,
        "complete": run.complete,
        "lost_events": run.lost_events,
        "warnings": list(run.warnings),
        "coverage": [
            {"process": c.process, "level": c.level.name.lower(), "from_ns": c.start, "to_ns": c.end}
            for c in run.coverage
        ],
        "gaps": [
            {
                "process": g.process,
                "cause": g.cause,
                "from_ns": g.start,
                "to_ns": g.end,
                "lost_events": g.lost,
            }
            for g in run.gaps
        ],
        "processes": [_process(process) for process in run.processes],
        "threads": [
            _thread(run, thread, states.get(thread.id), nodes.get(thread.id), stack) for thread in run.threads
        ],
        "tasks": task_rows(report, stack),
        "tasks_left_out": tasks_left_out(report),
        "locks": [
            {"id": lock.id, "process": lock.process, "name": lock.name, "kind": lock.kind.name.lower()}
            | _fields(
                lock, "acquisitions contended wait_ns wait_p50_ns wait_p99_ns wait_max_ns hold_ns signal"
            )
            | _fields(lock, "summed_waits summed_ns")
            | {"holder_time": lock.holder_time and asdict(lock.holder_time)}
            for lock in run.locks
        ],
        "waits": [_wait(run, place, stack) for place in run.waits],
        "blame": [
            {
                "process": run.locks[b.lock].process,
                "lock_id": b.lock,
                "lock": run.locks[b.lock].name,
                "waiter": run.threads[b.waiter].name,
                "waiter_tid": run.threads[b.waiter].tid,
                "holder": run.holder_name(b),
                "holder_tid": None if b.holder is None else run.threads[b.holder].tid,
                "wait_ns": b.wait_ns,
                "holder_stack": stack(b.site),
                "cause": b.cause.value,
                "stack_basis": b.basis.value,
                "estimated": b.estimated,
                "summed": b.summed,
            }
            for b in run.blame
        ],
        "blame_summed": any(b.summed for b in run.blame),
        "throws": [
            {
                "process": run.threads[event.thread].process,
                "thread": run.threads[event.thread].name,
                "tid": run.threads[event.thread].tid,
                "type": run.sites[event.site].text,
                "count": event.count,
                "holds_gil": bool(event.flags & Flag.HOLDS_GIL),
                "locks": [run.locks[held.lock].name for held in event.held],
                "stack": stack(event.site),
            }
            for event in run.rare_events
            if event.type == Type.THROW
        ],
        "pauses": [
            {"process": run.threads[p.thread].process, "thread": run.threads[p.thread].name}
            | _fields(p, "count total_ns longest_ns")
            | {"stack": stack(p.site)}
            for p in pauses(run)
        ],
        "findings": [finding_json(finding) for finding in report.findings],
        "suppressed": [_fields(finding, "id kind severity summary") for finding in report.suppressed],
    }


def write_json(report: Report, out: IO[str]) -> None:
    """Prints the JSON. A large report has one row on each line, which is a third smaller and much faster."""
    data = to_json(report)
    if (
        not data["blame_summed"]
        and sum(len(rows) for rows in data.values() if isinstance(rows, list)) <= _MAX_INDENTED_ROWS
    ):
        out.writelines(json.JSONEncoder(indent=1).iterencode(data))
        out.write("\n")
        return
    compact = json.JSONEncoder(separators=(",", ":")).encode
    for number, (key, value) in enumerate(data.items()):
        out.write(f'{"," if number else "{"}\n "{key}": ')
        if isinstance(value, list) and value:
            out.writelines(f"{',' if index else '['}\n  {compact(row)}" for index, row in enumerate(value))
            out.write("\n ]")
        else:
            out.write(compact(value))
    out.write("\n}\n")


def comparison_json(comparison: Comparison) -> Json:
    """Returns what `gilscope diff --json` prints."""

    def side(report: Report) -> Json:
        return {"verdict": asdict(report.verdict), "watched_ns": report.run.watched_ns}

    return {
        "schema": SCHEMA,
        "before": side(comparison.before),
        "after": side(comparison.after),
        "findings": {
            name: list(map(finding_json, getattr(comparison, name))) for name in ("gone", "new", "remaining")
        },
        "waits": [
            _fields(each, "on place")
            | {f"{name}_ns_per_s": round(getattr(each, name) * 1e9) for name in ("before", "after", "change")}
            for each in comparison.waits
        ],
        "caveats": comparison.caveats,
    }


def finding_json(finding: Finding) -> Json:
    return _fields(finding, "id kind severity summary advice proven") | {
        "merged_ids": list(finding.merged_ids),
        "locks": list(finding.locks),
        "evidence": [
            _fields(item, "process tid thread role label")
            | {"stack": _stack(item.stack), "stack_cut": item.cut}
            for item in finding.evidence
        ],
        "cycle": [asdict(edge) for edge in finding.cycle],
        "notes": list(finding.notes),
        "processes": list(finding.processes),
        "time_ns": finding.time,
        "count": finding.count,
        "cost_ns": finding.cost_ns,
    }


def _wait(run: Run, place: WaitPlace, stack: Callable[[int], list[Json]]) -> Json:
    def who(row: WaitPlace | Ender) -> Json:
        return {
            "process": row.process,
            "threads": [run.threads[id].name for id in row.threads],
            "tasks": [*row.tasks],
        }

    return (
        who(place)
        | _fields(place, "on for_work count total_ns max_ns sampled")
        | {
            "resource": place.resource.name.lower() if place.resource is not None else None,
            "lock_id": place.lock,
            "stack": stack(place.site),
            "ended_by": [
                who(ender) | _fields(ender, "total_ns asleep") | {"stack": stack(ender.site)}
                for ender in place.ended_by
            ],
        }
    )


def _process(process: RunProcess) -> Json:
    return _fields(
        process,
        "id pid host rank python free_threaded exit name role parent problem missed_holds "
        "gil_utilization gil_contention "
        "throttled_ns stopped_ns",
    ) | {
        "told_to_end_ns": process.told_to_end,
        "killed": process.killed.name.lower() if process.killed else None,
    }


def _thread(
    run: Run,
    thread: RunThread,
    state: RunThreadState | None,
    node: Node | None,
    stack: Callable[[int], list[Json]],
) -> Json:
    wait = state.waits_for if state and state.state != "idle" else None
    return _fields(
        thread,
        "process tid name gil_acquisitions gil_hold_ns gil_wait_ns gilstate_ensures lock_wait_ns idle_ns "
        "other_wait_ns ready_ns running_ns unwatched_ns",
    ) | {
        "state": state.state if state else None,
        "syscall": state.syscall if state else None,
        "waits_for": wait.lock if wait else None,
        "holder_tid": run.threads[wait.holder].tid if wait and wait.holder is not None else None,
        "holds": [held.lock for held in state.holds] if state else None,
        "waits_on": _waits_on(run, node) if node else None,
        "stack": stack(node.site if node else state.site) if state else None,
    }


def _waits_on(run: Run, node: Node) -> Json | None:
    """Returns what a thread waited on when it was last seen. `since_ns` is below 0 if that began earlier."""
    link = main_link(node)
    if link and link.need:
        resource, name = link.need.resource.name.lower(), link.need.name
    elif link and link.wait and is_join(run, link.wait):
        resource, name = "thread", holder_name(run, link.wait)
    elif node.state.state == "waiting" and node.state.waits_for:
        resource, name = "lock", run.locks[node.state.waits_for.lock].name
    elif node.state.state in ("idle", "syscall"):
        resource, name = "other", node.state.syscall or ""
    else:
        return None
    return {
        "resource": resource,
        "name": name,
        "idle": node.idle,
        "since_ns": node.snapshot.time - node.age_ns,
    }


def _stack(frames: Sequence[Frame]) -> list[Json]:
    return [
        _fields(frame, "function file line python" + ("" if frame.python else " library build_id offset"))
        | ({"inlined": True} if frame.inlined else {})
        for frame in frames
    ]


def _fields(item: object, names: str) -> Json:
    return {name: getattr(item, name) for name in names.split()}
