"""What other people's scripts and old traces depend on. These lists may grow, and never lose a name."""

import argparse
import inspect
from pathlib import Path

import pytest
from gilscope.analysis.findings import KINDS, SEVERITIES
from gilscope.tracefile.reader import open_trace

import gilscope
from gilscope.cli import build_parser
from tests.live.harness import record
from tests.pythons import python_for

MADE_UP = Path(__file__).parent / "tracefile" / "version-1.gilscope"
REAL = MADE_UP.with_name("real-version-1.gilscope")
REAL_2 = MADE_UP.with_name("real-version-2.gilscope")

PROBING = "-p --pid --level=waits|gil|locks --max-overhead --duration --engine=auto|builtin|bcc|preload"
RULES = "--fail-on --suppress --stall"
FLAGS = {
    "record": f"{PROBING} {RULES} -o --output --force --keep-last --grace --stop-on --throws",
    "dump": f"{RULES} -p --pid -o --output --force --json --full-stacks --core --executable --root",
    "top": PROBING,
    "watch": f"{PROBING} -o --output --save-on --keep-last --max-size --metrics --stall --suppress",
    "diff": "--json --stall",
    "report": f"{RULES} --json --full-stacks",
    "plot": "-o --output --from --to --thread",
    "export": "-o --output --format=html|perfetto|parquet|folded|flamegraph",
    "demo": "-o --output",
    "doctor": "-p --pid",
}

FRAME = "function file line python library build_id offset"
KEYS = {
    "": "schema duration_ns complete lost_events warnings coverage gaps processes threads locks blame throws "
    "pauses findings suppressed verdict waits tasks tasks_left_out",
    "verdict": "state summary",
    "coverage": "process level from_ns to_ns",
    "gaps": "process cause from_ns to_ns lost_events",
    "processes": "id pid host rank python free_threaded exit name parent problem missed_holds "
    "gil_utilization "
    "gil_contention told_to_end_ns killed throttled_ns stopped_ns",
    "threads": "process tid name gil_acquisitions gil_hold_ns gil_wait_ns gilstate_ensures lock_wait_ns "
    "idle_ns state syscall waits_for holder_tid holds stack other_wait_ns ready_ns running_ns unwatched_ns",
    "locks": "id process name kind acquisitions contended wait_ns wait_p50_ns wait_p99_ns wait_max_ns "
    "hold_ns signal holder_time summed_waits summed_ns",
    "holder_time": "running_ns ready_ns asleep_ns handoff_ready_ns",
    "waits": "process threads tasks on for_work count total_ns max_ns sampled resource lock_id stack "
    "ended_by",
    "ended_by": "process threads tasks total_ns asleep stack",
    "blame": "process lock_id lock waiter waiter_tid holder holder_tid wait_ns holder_stack cause "
    "stack_basis estimated",
    "findings": "id kind severity summary advice locks evidence cycle notes processes time_ns count cost_ns",
    "evidence": "process tid thread role label stack stack_cut",
    "cycle": "thread held wanted",
    "stack": FRAME,
    "holder_stack": FRAME,
}


def test_a_real_trace_of_the_first_format_opens_whole_and_gives_its_finding():
    recording, trace = open_trace(REAL), gilscope.load(REAL)
    assert (recording.complete, recording.warnings) == (True, [])
    assert sum(len(events) for events in recording.events()) == 1732
    takes = {thread["name"]: thread["gil_acquisitions"] for thread in trace.to_dict()["threads"]}
    assert takes == {"MainThread": 507, "deposit": 1, "audit": 1}
    (finding,) = trace.findings
    assert (finding.id, finding.severity) == ("lock-order-inversion-459df266", "error")
    assert finding.locks == ("transfer.accounts", "transfer.ledger")
    frames = {(frame.function, frame.line) for side in finding.evidence for frame in side.stack}
    assert {("deposit", 7), ("audit", 12)} <= frames


def test_a_real_trace_of_the_second_format_opens_whole_and_gives_its_waits():
    recording, trace = open_trace(REAL_2), gilscope.load(REAL_2)
    assert (recording.complete, recording.warnings) == (True, [])
    assert sum(len(events) for events in recording.events()) == 7125
    assert {finding.id for finding in trace.findings} == {
        "pool-starved-afbb9e70",
        "event-loop-blocked-971e39d0",
    }
    waits = {row["on"]: row for row in trace.to_dict()["waits"]}
    pool, lock = waits["pool, a queue.Queue"], waits["lock, an asyncio.Lock"]
    assert (pool["count"], pool["total_ns"], pool["sampled"]) == (17, 1_554_903_305, False)
    assert (lock["count"], lock["total_ns"], lock["sampled"]) == (5, 643_276_564, True)
    assert "query" in {frame["function"] for frame in pool["ended_by"][0]["stack"]}


def test_the_public_names_stay():
    public = "Evidence Finding Frame GilscopeError Trace dump label load record tracing"
    assert " ".join(gilscope.__all__) == public
    members = " ".join(name for name in dir(gilscope.Trace) if not name.startswith("_"))
    assert members == (
        "blame complete export findings intervals labels locks lost_events plot report threads to_dict "
        "verdict waits"
    )
    parameters = {
        gilscope.load: "paths",
        gilscope.dump: "pid",
        gilscope.record: "command pids output level duration max_overhead keep_last grace throws engine",
        gilscope.tracing: "output level max_overhead stall overwrite",
        gilscope.label: "name",
        gilscope.Trace.plot: "self start end threads",
        gilscope.Trace.export: "self format path",
        gilscope.Finding: "id kind severity summary advice locks evidence",
        gilscope.Evidence: "process tid thread role stack",
        gilscope.Frame: FRAME,
    }
    for function, names in parameters.items():
        assert set(names.split()) <= set(inspect.signature(function).parameters)


def test_every_commands_flags_stay():
    (commands,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    found = {
        name: {
            flag + (f"={'|'.join(action.choices)}" if action.choices else "")
            for action in parser._actions
            for flag in action.option_strings
        }
        for name, parser in commands.choices.items()
    }
    assert found == {name: {"-h", "--help", *flags.split()} for name, flags in FLAGS.items()}


def test_the_kinds_and_severities_of_findings_stay():
    assert set(SEVERITIES) == {"info", "warning", "error"}
    kinds = """deadlock lock-order-inversion teardown-gil-use crash fork-with-lock-held
        critical-section-suspended blocked-holding-gil gil-hog gil-convoy gil-reenabled
        fork-lost-threads process-died exit-blocked stall event-loop-blocked pool-starved cpu-starved"""
    assert set(KINDS) == set(kinds.split())


def gather_keys(value, name, found):
    if isinstance(value, dict):
        found.setdefault(name, set()).update(value)
        for key, inner in value.items():
            gather_keys(inner, key, found)
    elif isinstance(value, list):
        for inner in value:
            gather_keys(inner, name, found)


def test_the_json_keys_stay():
    found = {}
    for path in (REAL, REAL_2, MADE_UP):
        report = gilscope.load(path).to_dict()
        assert report["schema"] == 1
        gather_keys(report, "", found)
    for name, keys in KEYS.items():
        assert set(keys.split()) <= found[name], name


@pytest.mark.live
def test_the_json_keys_of_a_throw_stay(tmp_path):
    source = "import ctypes; ctypes.CDLL('libstdc++.so.6')._ZSt17__throw_bad_allocv()"
    (throw,) = record(tmp_path, python_for("debian"), "-c", source, flags=["--throws"], cwd=tmp_path).json[
        "throws"
    ]
    assert set(throw) >= {"process", "thread", "tid", "type", "count", "holds_gil", "locks", "stack"}
