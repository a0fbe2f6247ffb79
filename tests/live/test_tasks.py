"""asyncio's tasks, on real processes: what a dump shows, deadlocks, stalls and sampled waits."""

import subprocess
import sys
import time
from collections import Counter
from functools import cache

import pytest
from gilscope.analysis import stacks
from gilscope.analysis.report import build as build_report
from gilscope.analysis.run import Live, analyze
from gilscope.analysis.views.json_report import to_json
from gilscope.analysis.views.text.report import render
from gilscope.tracefile.reader import open_trace
from gilscope.tracefile.resources import Resource
from gilscope.tracefile.task_graph import find_cycles
from gilscope.tracer.snapshot.dump import dump

from tests.live.harness import CASES, findings, launched, read_until, record
from tests.live.hung_jobs import HANGS, Answer, check_by_record, dump_with_text, started
from tests.machine import SLOWDOWN
from tests.pythons import BUILDS, python_for

pytestmark = pytest.mark.live

PROGRAM = HANGS / "tasks.py"
# By scenario: the user's innermost function in each task of the cycle, and whether it is proven.
DEADLOCKS = {
    "two_locks": (("transfer", "transfer"), True),
    "own_lock": (("load",), True),
    "each_other": (("ping", "pong"), True),
    "through_gather": (("child", "through_gather"), True),
    "through_wait": (("child", "through_wait"), True),
    "through_group": (("child", "through_group"), True),
    "through_generators": (("child",), True),
    "in_sleeping_group": (("await_self",), True),
    "all_slots": (("crawl",), True),
}
TWINS = [
    *("two_locks_twin", "through_wait_twin", "all_slots_twin", "hidden_slot_twin", "lock_as_signal_twin"),
    *("wait_for_twin", "acquire_in_time_twin", "timeout_twin", "cancel_later_twin", "condition_twin"),
    "nursery_twin",
]
HEALTHY = "idle_twin", "busy_lock_twin", "two_locks_twin", "lock_as_signal_twin", "pools", "forked"
NEED_3_11 = {"through_group", "in_sleeping_group", "timeout_twin"}


def dumped(*names, python=sys.executable, stall_s=0.5):
    """Returns the JSON and the text of a dump of these scenarios."""
    with started(python, PROGRAM, *names) as process:
        report = build_report([dump([process.pid], stall=stall_s)], stall_s=stall_s)
    return to_json(report), " ".join(render(report).split())


def own_function(stack):
    return next(f["function"] for f in stack if f["file"] == str(PROGRAM)).rpartition(".")[2]


def cycles(report):
    found = [each for each in findings(report) if each["kind"] == "deadlock"]
    return Counter(
        (tuple(sorted(own_function(side["stack"]) for side in each["evidence"])), each["proven"])
        for each in found
    )


@cache
def runnable(python, *names):
    is_old = subprocess.run([python, "-c", "import sys; sys.exit(sys.version_info < (3, 11))"]).returncode
    return [name for name in names if not (is_old and name in NEED_3_11)]


def check_deadlocks_and_twins(python, *flags):
    names = runnable(python, *DEADLOCKS)
    report, text = dumped(*flags, *names, python=python)
    assert cycles(report) == Counter(DEADLOCKS[name] for name in names), text
    assert report["verdict"]["state"] == "hung"
    assert "waits for Cache.lock, an asyncio.Lock, which it holds itself" in text

    report, text = dumped(*flags, *runnable(python, *TWINS), python=python, stall_s=0.7)
    assert not cycles(report), text
    stalled = {own_function(each["evidence"][-1]["stack"]) for each in findings(report)}
    assert stalled == {"child", "crawl", "transfer", "acquire_in_time_twin", "load"}, text


def test_each_deadlock_is_found_and_no_twin_is_one():
    check_deadlocks_and_twins(sys.executable)


@pytest.mark.matrix
@pytest.mark.parametrize("build", BUILDS)
def test_the_same_holds_on_every_interpreter(build):
    check_deadlocks_and_twins(python_for(build))


@pytest.mark.wheels
def test_the_same_holds_under_uvloop():
    check_deadlocks_and_twins(python_for("servers"), "--uvloop")


@pytest.mark.matrix
@pytest.mark.parametrize("build", ["pyenv-3.8", "pyenv-3.12"])
def test_the_same_holds_for_tasks_that_are_written_in_python(build):
    check_deadlocks_and_twins(python_for(build), "--python-tasks")


def test_what_asyncios_own_objects_do_not_show_is_inferred():
    report, text = dumped("bare_acquire", "wrapped_lock", "through_nursery")
    assert cycles(report) == {
        (("child",), False): 1,
        (("__aenter__", "wrapped_lock"), False): 1,
        (("__aexit__", "child"), False): 1,
    }, text
    assert "inferred from the tasks' code" in text
    assert "task nursling #" in text


def test_a_timeout_of_none_excuses_nothing_and_a_loop_may_be_in_any_thread():
    report, text = dumped("no_timeout", "other_thread")
    assert findings(report)[0]["count"] == 2, text
    stuck = {task["thread"] for task in report["tasks"] if own_function(task["stack"]) == "load"}
    assert stuck == {"MainThread", "second-loop"}


def test_healthy_tasks_get_no_finding_and_idle_ones_are_summed():
    report, text = dumped(*HEALTHY, stall_s=0.7)
    assert findings(report) == [], text
    assert "4 in consume (tasks.py)" in text
    assert len({task["process"] for task in report["tasks"]}) == 1  # the forked child's copies don't count


def test_a_long_wait_for_a_lock_is_a_stall_that_names_the_holder(tmp_path):
    with started(sys.executable, PROGRAM, "long_hold") as process:
        report, text = dump_with_text(tmp_path, process.pid)
    Answer("stall", frames=("child", "keep", "forever"), words=("an asyncio.Lock", "sleeps")).check(
        report, text
    )
    (waiters,) = [task for task in report["tasks"] if task["awaits"]["resource"] == "task_lock"]
    (holder,) = [report["tasks"][index] for index in waiters["awaits"]["tasks"]]
    assert (waiters["count"], waiters["thread"]) == (2, "MainThread")
    assert [frame["function"] for frame in holder["stack"]] == ["sleep", "forever", "keep"]
    assert holder["stack"][1]["line"] == PROGRAM.read_text().split("\n").index("async def forever():") + 2


def test_a_holder_that_keeps_the_loop_from_running_is_named():
    report, text = dumped("computing")
    assert "behind it, task computing, in computing" in text
    assert [task["name"] for task in report["tasks"] if task["state"] == "running"] == ["computing"]


def test_a_recording_stops_on_a_deadlock_of_tasks(tmp_path):
    answer = Answer("deadlock", ("Task-2", "Task-3"), ("transfer",), ("proven",))
    check_by_record(tmp_path, (sys.executable, CASES / "asyncio_lock_held.py", "hang"), answer)


def test_a_cycle_that_is_cancelled_is_taken_back_and_a_pool_is_told_from_a_queue_of_work(tmp_path):
    names = "cancelled_in_the_end", "pools", "busy_lock_twin"
    with launched(tmp_path, sys.executable, PROGRAM, *names) as recorded:
        read_until(recorded.process.stdout, "cancelled")
        time.sleep(1.3)
        recorded.process.terminate()
    trace = open_trace(recorded.path)
    assert any(find_cycles(snapshot.tasks) for snapshot in trace.task_snapshots)
    # However seldom the tasks were sampled, they were read once more before the job got the signal.
    (told,) = {process.told_to_end for process in trace.processes.values()} - {None}
    last = [snapshot for snapshot in trace.task_snapshots if snapshot.time < told][-1]
    assert told - last.time < 1e9 * SLOWDOWN
    assert not find_cycles(last.tasks)
    report = build_report([trace], stall_s=1)
    # Five tasks queue for each of the program's two pools.
    assert [each.kind for each in report.findings if each.severity != "info"] == ["pool-starved"] * 2
    run = report.run
    rows = {(place(run, row.site), row.resource): row for row in run.waits if row.tasks}
    assert {key: row.for_work for key, row in rows.items()} == {
        ("transfer", Resource.TASK_LOCK): False,
        ("query", Resource.SLOT): False,
        ("take_turn", Resource.SLOT): False,
        ("take_turn", Resource.TASK_LOCK): False,
        ("retry", Resource.QUEUE_ITEM): True,
    }
    assert place(run, rows["query", Resource.SLOT].ended_by[0].site) == "query"


def place(run, site):
    return stacks.user_frame(run.sites[site].frames).function


def test_samples_say_who_waited_for_whom_and_live_periods_count_each_once(tmp_path):
    recorded = record(tmp_path, sys.executable, CASES / "asyncio_lock_held.py")
    trace = open_trace(recorded.path)
    run = analyze([trace])
    (row,) = [row for row in run.waits if row.tasks and place(run, row.site) == "read_cache"]
    assert (row.on, row.resource, row.for_work) == ("cache_lock, an asyncio.Lock", Resource.TASK_LOCK, False)
    assert (place(run, row.ended_by[0].site), row.ended_by[0].tasks) == ("refresh_cache", ("Task-2",))
    # Eight tasks wait for 1.5 s, and then twice for 1.45 s.
    assert row.total_ns == pytest.approx(35.2e9, rel=0.1)
    assert (row.count, row.max_ns) == (24, pytest.approx(1.5e9, rel=0.2))
    assert recorded.findings() == []
    (stall,) = [each for each in build_report([trace], stall_s=1).findings if each.kind == "stall"]
    assert "in refresh_cache" in stall.summary
    assert "The wait ended later." in stall.notes

    live, total_ns = Live(trace.header), 0
    for each in (*trace.processes.values(), *trace.threads.values(), *trace.sites.values()):
        live.add(each)
    for waits in trace.task_waits:
        live.add(waits)
        total_ns += sum(each.total_ns for _ in range(2) for each in live.read().waits if each.tasks)
    assert total_ns == sum(each.total_ns for each in run.waits if each.tasks)


@pytest.mark.full
def test_a_flight_recorder_keeps_the_stacks_of_waits_and_of_an_old_deadlock(tmp_path):
    flags = "--duration", 4, "--keep-last", 1
    trace = open_trace(record(tmp_path, sys.executable, PROGRAM, "two_locks", flags=flags).path)
    report = build_report([trace])
    assert trace.kept_from is not None
    assert cycles(to_json(report)) == {(("transfer", "transfer"), True): 1}
    (row,) = [row for row in report.run.waits if row.tasks]
    assert place(report.run, row.site) == place(report.run, row.ended_by[0].site) == "transfer"
    assert row.total_ns < 2 * 3e9
