"""A pool's deadlock is found however long its queue is, and however many workers it has."""

import sys
import time

import pytest
from gilscope.analysis.findings.unread import unread
from gilscope.analysis.report import build as build_report
from gilscope.tracefile.reader import open_trace
from gilscope.tracer.snapshot.dump import dump

from tests.live.harness import run
from tests.live.hung_jobs import GIVE_UP_S, HANGS, started
from tests.machine import SLOWDOWN
from tests.pythons import BUILDS, python_for

pytestmark = pytest.mark.live

PROGRAM = HANGS / "large_pools.py"
POOLS = [("threads", 2, 100_000), ("threads", 1000, 0), ("processes", 2, 100_000), ("processes", 70, 0)]


def dumped(*arguments, python=sys.executable):
    with started(python, PROGRAM, *arguments) as process:
        time.sleep(0.3 * SLOWDOWN)
        return build_report([dump([process.pid])])


def errors(report):
    return [(finding.kind, finding.proven) for finding in report.findings if finding.severity == "error"]


def test_a_long_queue_and_many_workers_hide_no_deadlock():
    assert errors(dumped("threads", 150, 10_000)) == [("deadlock", True)]


@pytest.mark.full
@pytest.mark.parametrize("pool", POOLS, ids=str)
def test_a_dump_finds_the_deadlock_and_none_while_one_worker_can_go_on(pool):
    assert errors(dumped(*pool)) == [("deadlock", True)]
    healthy = dumped("--healthy", *pool)
    assert (errors(healthy), unread(healthy.run)) == ([], [])


@pytest.mark.full
@pytest.mark.parametrize("pool", POOLS[:3], ids=str)
def test_a_recording_stops_on_it(tmp_path, pool):
    flags = "--stop-on", "deadlock", "--duration", GIVE_UP_S, "-o", tmp_path / "trace"
    with started(sys.executable, PROGRAM, *pool) as process:
        run("record", "-p", process.pid, *flags)
    assert open_trace(tmp_path / "trace").end.reason == "deadlock"


@pytest.mark.matrix
@pytest.mark.parametrize("build", BUILDS)
def test_every_interpreter_has_its_queues_read_in_bulk(build):
    for pool in "threads", "processes":
        assert errors(dumped(pool, 2, 10_000, python=python_for(build))) == [("deadlock", True)]
