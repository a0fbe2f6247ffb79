"""Each kind of hang is explained by `dump` and by `record`, and nothing is said of its repaired twin."""

import time
from contextlib import ExitStack

import pytest

from tests.live.harness import attached, dump, read_until
from tests.live.hung_jobs import (
    HANGS,
    SETTLE_S,
    STALL,
    WAYS,
    Answer,
    engine_environment,  # noqa: F401
    report_of,
    started,
    summaries,
)
from tests.machine import SLOWDOWN
from tests.pythons import build, python_for

pytestmark = pytest.mark.live

WITH_GIL = "the GIL", "inferred"
LOCK_HELD = "state_lock", "MainThread"
# The heartbeat could end such a wait. It is a deadlock after 2 s, so it must be no stall before then.
PAST_HEARTBEAT = {"may_end": True, "stall_s": 4 * SLOWDOWN}
# By program, function and flags.
ANSWERS = {
    "native futex_lock": Answer(
        "deadlock", ("MainThread", "refresher"), ("cache_get", "cache_refresh"), WITH_GIL
    ),
    "native spin_lock": Answer(
        "deadlock", ("MainThread", "refresher"), ("table_get", "table_refresh"), (*WITH_GIL, "spin")
    ),
    "native native_pool": Answer(
        "deadlock", ("MainThread", "engine-worker"), ("pool_run", "pool_worker"), WITH_GIL
    ),
    "native atfork_join": Answer(
        "deadlock", ("MainThread", "exporter"), ("exporter_stop", "exporter_loop"), ("the GIL",)
    ),
    "native reentrant_callback": Answer("deadlock", frames=("on_message", "pool_run"), words=("inferred",)),
    "native openmp_after_fork": Answer("fork-lost-threads", frames=("add_up",), words=("libgomp", "spawn")),
    "native stop_the_world": Answer(
        "deadlock", ("MainThread", "refresher"), ("cache_get", "load_and_collect"), ("stop",)
    ),
    "processes full_stderr": Answer(
        "deadlock", frames=("full_stderr",), words=("(its stderr)", "full"), processes=2
    ),
    "processes write_to_cat": Answer(
        "deadlock", frames=("write_to_cat",), words=("cat", "full"), processes=2
    ),
    "processes wait_for_shell": Answer(
        "deadlock", frames=("wait_for_shell",), words=("cat", "full"), processes=3
    ),
    "processes unclosed_stdin": Answer("deadlock", frames=("unclosed_stdin",), words=("cat",), processes=2),
    "processes silent_child": Answer("stall", frames=("silent_child",), words=("sleep",), processes=2),
    "processes unix_sockets": Answer("deadlock", frames=("exchange",), words=("socket", "full"), processes=2),
    "processes loopback_sockets": Answer(
        "deadlock", frames=("exchange",), words=("127.0.0.1", "full"), processes=2
    ),
    "processes missing_newline": Answer("deadlock", frames=("missing_newline", "answer"), processes=2),
    "processes record_lock": Answer(
        "deadlock", frames=("record_lock", "migrate"), words=("schema.lock",), processes=2
    ),
    "processes two_shared_locks": Answer("deadlock", frames=("transfer",), processes=2),
    "processes killed_in_task": Answer("process-died", frames=("killed_in_task",), words=("SIGKILL",)),
    "processes killed_producer": Answer("process-died", frames=("killed_producer",), words=("SIGKILL",)),
    "processes executor_after_fork": Answer("fork-lost-threads", frames=("fetch",), words=("spawn",)),
    **{
        f"threads {function}{flag}": Answer(
            "deadlock",
            frames=(function, "update_state"),
            words=LOCK_HELD,
            **(PAST_HEARTBEAT if flag and function.endswith(("event", "queue")) else {}),
        )
        for function in (
            "lock_across_event",
            "lock_across_future",
            "lock_across_join",
            "lock_across_full_queue",
        )
        for flag in ("", " --heartbeat")
    },
    "threads forgotten_consumer": Answer("exit-blocked", ("consume",), ("consume",)),
    "threads retry_loop": Answer("stall", ("MainThread", "reconnect"), ("connect_with_retries",), LOCK_HELD),
    "threads silent_peer": Answer("stall", ("MainThread",), ("silent_peer", "ask"), ("socket",)),
}
# The pool has reaped its dead worker, so a dump can see only that the task is lost.
BY_DUMP = {"processes killed_in_task": Answer("stall", frames=("killed_in_task",), words=("lost",))}
PYTHONS = {"native stop_the_world": "conda-3.14t"}
IN_DEFAULT_SUITE = {
    ("native futex_lock", "record"),
    ("native spin_lock", "dump"),
    ("native openmp_after_fork", "dump"),
    ("processes write_to_cat", "record"),
    ("threads lock_across_event --heartbeat", "dump"),
    ("threads retry_loop", "record"),
}
IDLE = [
    *("threaded_server", "server_with_workers", "asyncio_server", "prefork_server"),
    *("process_pool", "executors", "native_pools", "signal_handler"),
]
SLOW = [
    *("alarm_releases_lock", "timer", "poller_sets_event", "slow_child", "slow_workers", "slow_pool"),
    *("slow_pool_after_a_kill", "slow_reader", "slow_native_task"),
]


@pytest.fixture
def env(engine_environment):  # noqa: F811
    return engine_environment


def command(name, python="debian"):
    program, *arguments = name.split()
    return python_for(PYTHONS.get(name, python)), HANGS / f"{program}.py", *arguments


def marks_of(name):
    return [pytest.mark.ebpf_only] * (name == "native spin_lock")


def hang(name, way):
    marks = [pytest.mark.full] * ((name, way) not in IN_DEFAULT_SUITE)
    marks += [*build(PYTHONS.get(name, "debian")).marks, *marks_of(name)]
    return pytest.param(name, way, marks=marks, id=f"{name.split(maxsplit=1)[1]}-{way}")


@pytest.mark.parametrize(("name", "way"), [hang(name, way) for name in ANSWERS for way in WAYS])
@pytest.mark.both_sources
def test_a_hang_is_explained(tmp_path, env, name, way):
    answer = (way == "dump" and BY_DUMP.get(name)) or ANSWERS[name]
    WAYS[way](tmp_path, command(name), answer, env=env)


def watch_together(folder, env, commands, check=lambda process: None):
    """Returns a recording's report and a dump's, each of all these programs, which must not end."""
    with ExitStack() as stack:
        processes = [stack.enter_context(started(*each, env=env)) for each in commands]
        first, *others = (process.pid for process in processes)
        with attached(folder, first, *others, *STALL, "--max-overhead", 0) as recorded:
            time.sleep(SETTLE_S)
            dumped = dump(first, *others, *STALL)
        for process in processes:
            assert process.poll() is None, process.args
            check(process)
    assert "ERROR" not in recorded.stderr, recorded.stderr  # nor one that was taken back later
    return report_of(recorded), dumped


@pytest.mark.alone  # on a busy machine, a thread that has the GIL but no CPU looks like a hog
@pytest.mark.parametrize(
    "prefix",
    [
        "threads",
        pytest.param("native", marks=pytest.mark.full),
        pytest.param("processes", marks=pytest.mark.full),
        pytest.param("native stop_the_world", marks=pytest.mark.matrix),
    ],
)
def test_the_repaired_twins_get_nothing_above_info(tmp_path, env, prefix):
    names = (
        [prefix] if prefix in PYTHONS else [n for n in ANSWERS if n.startswith(prefix) and n not in PYTHONS]
    )
    commands = [(*command(name), "--fixed") for name in names]
    for report in watch_together(tmp_path, env, commands, lambda process: read_until(process.stdout, "done")):
        assert summaries(report) == []
        assert report["verdict"]["state"] in ("healthy", "limited"), report["verdict"]


@pytest.mark.parametrize("python", [build("debian"), build("pyenv-3.8"), build("conda-3.14t")])
def test_idle_programs_get_nothing_above_info(tmp_path, env, python):
    for report in watch_together(tmp_path, env, [command(f"healthy {name}", python) for name in IDLE]):
        assert summaries(report) == []
        assert report["verdict"]["state"] == "healthy", report["verdict"]


@pytest.mark.parametrize("python", [build("debian"), build("pyenv-3.8"), build("conda-3.14t")])
def test_slow_programs_get_a_stall_at_most(tmp_path, env, python):
    for report in watch_together(tmp_path, env, [command(f"healthy {name}", python) for name in SLOW]):
        assert [summary for summary in summaries(report) if not summary.startswith("stall:")] == []
        assert report["verdict"]["state"] != "hung", report["verdict"]
