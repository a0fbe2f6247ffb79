"""Hangs from public reports get their right answer from `dump` and `record`, and their twins get none."""

import shutil

import pytest

from tests.live.harness import CASES, record
from tests.live.hung_jobs import WAYS, Answer, summaries
from tests.pythons import build, python_for

pytestmark = [pytest.mark.live, pytest.mark.timeout(300)]

# Each case's interpreter, and its answer.
ANSWERS = {
    "polars_to_pandas_rwlock": (
        "polars-1.40",
        Answer("deadlock", ("request-0", "request-1"), ("serve",), ("the GIL", "Rust RwLock", "inferred")),
    ),
    "rust_mutex_gil": (
        "pyenv-3.11",
        Answer("deadlock", ("MainThread", "filler"), ("get", "fill"), ("the GIL", "Rust Mutex", "inferred")),
    ),
    "sklearn_fork_libgomp": (
        "sklearn-1.5",
        Answer("fork-lost-threads", frames=("cluster",), words=("libgomp", "spawn", "forkserver")),
    ),
    "mp_join_before_get": (
        "pyenv-3.11",
        Answer(
            "deadlock", ("MainThread", "QueueFeederThread"), words=("pipe", "full", "renderer"), processes=2
        ),
    ),
    "flock_two_processes": (
        "pyenv-3.11",
        Answer("deadlock", frames=("update",), words=("index.lock", "cache.lock"), processes=2),
    ),
    "pool_worker_killed_idle": ("pyenv-3.11", Answer("process-died", words=("SIGKILL", "lock"))),
    "executor_nested_wait": ("pyenv-3.11", Answer("deadlock", frames=("supervise",), words=("pool",))),
    "import_process_pool": (
        "pyenv-3.12",
        Answer("deadlock", ("MainThread", "QueueFeederThread"), ("load",), ("import lock",)),
    ),
    "asyncio_result_on_loop": (
        "pyenv-3.11",
        Answer("deadlock", ("MainThread",), ("on_writable",), ("loop",)),
    ),
    "aiosqlite_unclosed_exit": ("sklearn-1.5", Answer("exit-blocked", words=("_connection_worker_thread",))),
    "freethreaded_stw_exit": (
        "conda-3.13.5t",
        Answer("teardown-gil-use,deadlock", words=("profiler-", "stop-the-world")),
    ),
    "ranks_in_different_collectives": (
        "torch-2.13",
        Answer(
            "deadlock,stall",
            frames=("save_checkpoint",),
            words=("rank 0", "all_reduce", "rank 1", "barrier"),
            processes=2,
            stall_s=5,
        ),
    ),
    "sqlalchemy_pool_leak": ("libraries", Answer("stall", frames=("get_user",), words=("get_user",))),
    "regex_backtracking": (
        "pyenv-3.12",
        Answer("stall", ("MainThread",), ("first_statement",), ("first_statement",)),
    ),
}
# A dump comes too late to see the worker die.
BY_DUMP = {"pool_worker_killed_idle": Answer("process-died,deadlock", words=("lock",))}
IN_DEFAULT_SUITE = {
    ("mp_join_before_get", "dump"),
    ("executor_nested_wait", "dump"),
    ("asyncio_result_on_loop", "dump"),
    ("flock_two_processes", "record"),
    ("pool_worker_killed_idle", "record"),
}


def case(*values):
    marks = [*build(ANSWERS[values[0]][0]).marks, *[pytest.mark.full] * (values not in IN_DEFAULT_SUITE)]
    if values[0].startswith("rust"):
        marks.append(pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc"))
    return pytest.param(*values, marks=marks)


def command(name):
    return python_for(ANSWERS[name][0]), CASES / f"{name}.py"


@pytest.mark.parametrize(("name", "way"), [case(name, way) for name in ANSWERS for way in WAYS])
@pytest.mark.both_sources
def test_a_case_gets_its_answer(tmp_path, name, way):
    answer = (way == "dump" and BY_DUMP.get(name)) or ANSWERS[name][1]
    WAYS[way](tmp_path, command(name), answer)


@pytest.mark.parametrize("name", [case(name) for name in ANSWERS])
def test_its_fixed_twin_gets_nothing_above_info(tmp_path, name):
    # The default --stall, since a compiler or a large import may well take a second.
    recorded = record(tmp_path, *command(name), "--fixed")
    report = recorded.json
    assert (recorded.status, recorded.stdout) == (0, "ready\ndone\n"), recorded.stderr
    assert summaries(report) == [], recorded.stderr
    assert report["verdict"]["state"] in ("healthy", "limited"), recorded.stderr
