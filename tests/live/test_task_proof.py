"""A cycle of asyncio tasks that other code may break is no deadlock, or no proven one."""

import sys

import pytest
from gilscope.analysis.report import build as build_report
from gilscope.tracefile.reader import open_trace
from gilscope.tracer.snapshot.dump import dump

from tests.live.harness import record
from tests.live.hung_jobs import HANGS, started
from tests.pythons import BUILDS, python_for

pytestmark = pytest.mark.live

PROGRAM = HANGS / "rescued_tasks.py"
RELEASED = [
    *("signal_by_hand", "signal_in_block", "signal_in_manager", "handed_over", "growing_semaphore"),
    *("slot_from_callback", "partial_timer"),
]
# By scenario, the function that calls `cancel`.
SUPERVISED = {
    "supervisor": "supervisor",
    "supervisor_through_method": "stop",
    "supervisor_as_timer": "cancel_all",
    "supervisor_as_thread": "watch",
}
PYTHONS = [
    None,
    *(pytest.param(*build.values, id=build.id, marks=pytest.mark.matrix) for build in BUILDS),
]


def dumped(build, *names):
    with started(python_for(build) if build else sys.executable, PROGRAM, *names) as process:
        return build_report([dump([process.pid], stall=0.7)], stall_s=0.7)


@pytest.mark.parametrize("build", PYTHONS)
def test_a_lock_that_other_code_is_to_release_is_no_deadlock(build):
    report = dumped(build, *RELEASED, "bug_beside_a_borrower")
    (deadlock,) = [finding for finding in report.findings if finding.kind != "stall"]
    assert "borrow" in {frame.function for frame in deadlock.evidence[0].stack}
    assert (deadlock.kind, deadlock.count, deadlock.proven) == ("deadlock", 1, False)


@pytest.mark.parametrize("build", PYTHONS)
def test_a_cycle_that_living_code_may_cancel_is_not_proven(build):
    report = dumped(build, *SUPERVISED)
    assert [(finding.kind, finding.proven) for finding in report.findings] == [("deadlock", False)]
    cancellers = report.run.task_snapshots[-1].cancellers
    assert {frame.function.rpartition(".")[2] for frame in cancellers} == set(SUPERVISED.values())


@pytest.mark.full
def test_such_a_cycle_ends_no_job(tmp_path):
    flags = "--stop-on", "deadlock", "--duration", 5
    recorded = record(tmp_path, sys.executable, PROGRAM, "supervisor", flags=flags)
    assert recorded.finding("deadlock")["proven"] is False
    assert open_trace(recorded.path).end.reason == "duration"
