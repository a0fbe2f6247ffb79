"""A deadlock is found among very many asyncio tasks, and what is beyond a limit is said."""

import sys
import time

import pytest
from gilscope.analysis.findings.unread import unread
from gilscope.analysis.report import build as build_report
from gilscope.analysis.views.json_report import to_json
from gilscope.analysis.views.text.report import render
from gilscope.tracefile.reader import open_trace
from gilscope.tracer.snapshot.dump import dump

from tests.live import harness
from tests.live.harness import findings, functions, record
from tests.live.hung_jobs import GIVE_UP_S, HANGS, started
from tests.live.test_core_files import core_of, read
from tests.machine import SLOWDOWN
from tests.pythons import BUILDS, python_for

pytestmark = pytest.mark.live

PROGRAM = HANGS / "crowds.py"
COUNT = 100_000
# By crowd: the function that waits in the cycle, and how many tasks there are besides the crowd.
DEADLOCKS = {
    "idle": ("transfer", 3),
    "behind": ("transfer", 3),
    "children": ("queued", 2),
    "siblings": ("transfer", 3),
}


def full(*values):
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def dumped(*arguments, python=sys.executable):
    """Returns the report of a dump, and the CPU time that it took."""
    with started(python, PROGRAM, *arguments) as process:
        began = time.process_time()
        report = build_report([dump([process.pid], stall=0.5)], stall_s=0.5)
        return report, time.process_time() - began


def check_deadlock(report, function, tasks=None):
    (finding,) = findings(report, "error")
    assert (finding["kind"], finding["proven"], report["verdict"]["state"]) == ("deadlock", True, "hung")
    assert function in functions(finding)
    assert report["tasks_left_out"] == 0
    assert len(report["tasks"]) <= 9  # as many as there are kinds of task in "families"
    assert tasks in (None, sum(task["count"] for task in report["tasks"]))


def check_dump(crowd, *flags, python=sys.executable):
    report, cpu_s = dumped(*flags, crowd, COUNT, python=python)
    function, others = DEADLOCKS[crowd]
    check_deadlock(to_json(report), function, COUNT + others)
    assert cpu_s < 4 * SLOWDOWN


def test_a_dump_finds_a_deadlock_of_a_parent_and_20000_children():
    check_deadlock(to_json(dumped("children", 20_000)[0]), "queued", 20_002)


@pytest.mark.full
@pytest.mark.parametrize("crowd", DEADLOCKS)
def test_a_core_file_shows_a_deadlock_among_100000_tasks(tmp_path, crowd):
    report, _ = read(core_of(tmp_path, python_for("debian"), PROGRAM, crowd, COUNT))
    function, others = DEADLOCKS[crowd]
    check_deadlock(report, function, COUNT + others)


@pytest.mark.full
@pytest.mark.parametrize("crowd", DEADLOCKS)
def test_a_dump_finds_a_deadlock_among_100000_tasks(crowd):
    check_dump(crowd)


@pytest.mark.matrix
@pytest.mark.parametrize("build", BUILDS)
def test_every_interpreter_is_read_in_bulk(build):
    python = python_for(build)
    check_dump("children", python=python)
    report, cpu_s = dumped("families", COUNT // 2, python=python)
    check_deadlock(to_json(report), "transfer")
    assert cpu_s < 4 * SLOWDOWN
    assert not findings(to_json(dumped("last_slot_twin", 600, python=python)[0]), "error")


@pytest.mark.wheels
@pytest.mark.parametrize("crowd", DEADLOCKS)
def test_the_same_holds_under_uvloop(crowd):
    check_dump(crowd, "--uvloop", python=python_for("servers"))


@pytest.mark.parametrize("twin", ["last_slot_twin", *full("last_timer_twin", "last_group_twin")])
def test_the_one_task_or_timer_of_a_crowd_that_breaks_a_cycle_is_not_overlooked(twin):
    report, _ = dumped(twin, 2000)
    assert [finding.kind for finding in report.findings] == ["stall"]


@pytest.mark.full
@pytest.mark.parametrize(("crowd", "count"), [("deep", 500), ("families", 30_000)])
def test_long_await_chains_and_tasks_with_children_hide_no_deadlock(crowd, count):
    check_deadlock(to_json(dumped(crowd, count)[0]), "transfer")


@pytest.mark.full
def test_a_snapshot_that_cannot_list_all_stuck_tasks_keeps_whole_cycles():
    report, _ = dumped("pairs", 17_000)
    assert [finding.kind for finding in report.findings] == ["deadlock"]
    assert report.run.task_snapshots[-1].left_out == 17_000 - 16_384


@pytest.mark.full
def test_a_task_beyond_a_limit_is_told():
    report, _ = dumped("deep", 4500)
    assert len(unread(report.run)) == to_json(report)["tasks_left_out"] == 1
    assert "A hang may have been missed" in render(report)


@pytest.mark.full
@pytest.mark.parametrize("crowd", DEADLOCKS)
@pytest.mark.usefixtures("source")
def test_a_launched_job_is_stopped_on_the_deadlock(tmp_path, crowd):
    flags = "--stop-on", "deadlock", "--duration", GIVE_UP_S, "--grace", 1
    recorded = record(tmp_path, sys.executable, PROGRAM, crowd, COUNT, flags=flags)
    assert open_trace(recorded.path).end.reason == "deadlock"
    check_deadlock(recorded.json, DEADLOCKS[crowd][0])


@pytest.mark.full
@pytest.mark.parametrize("is_healthy", [False, True])
def test_a_recording_that_is_shorter_than_a_reading_still_reads_every_task(tmp_path, is_healthy):
    recorded = harness.Recorded(harness.new_path(tmp_path))
    with started(sys.executable, PROGRAM, *["--healthy"] * is_healthy, "idle", COUNT) as process:
        flags = "--duration", 0.05, "--fail-on", "deadlock"
        done = harness.run("record", "-p", process.pid, "-o", recorded.path, *flags)
    assert done.returncode == (not is_healthy), done.stderr
    if is_healthy:
        assert sum(task["count"] for task in recorded.json["tasks"]) == COUNT + 1
    else:
        check_deadlock(recorded.json, "transfer", COUNT + 3)
