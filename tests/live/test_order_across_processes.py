"""Lock orders are joined across the processes of one program, and only for locks that would be one."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

import gilscope
from tests.live.harness import TIMEOUT_S, findings, library, record, script
from tests.pythons import python_for

pytestmark = pytest.mark.live
FULL = pytest.mark.full
INVERSION = "lock-order-inversion"

BANK = """
    import threading
    ledger, audit, gate = threading.Lock(), threading.Lock(), threading.Lock()
    def in_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    def post():
        with ledger:
            with audit:
                pass
    class Registry:
        first = threading.Lock()
        second = threading.RLock()
        def add(self):
            with self.first, self.second: pass
    class Account:
        def __init__(self):
            self.lock, self.history = threading.Lock(), threading.Lock()
        def deposit(self):
            with self.lock, self.history: pass
        def report(self):
            with self.history, self.lock: pass
"""
NATIVE = """
    #include <Python.h>
    static pthread_mutex_t cache_mutex = PTHREAD_MUTEX_INITIALIZER;
    void lookup(void) { pthread_mutex_lock(&cache_mutex); pthread_mutex_unlock(&cache_mutex); }
    void notify(void) {
        pthread_mutex_lock(&cache_mutex);
        PyGILState_Release(PyGILState_Ensure());
        pthread_mutex_unlock(&cache_mutex);
    }
""".replace("<Python.h>", "<pthread.h>\n    int PyGILState_Ensure(void); void PyGILState_Release(int);")

# Runs `one` and `other` in two children, or with "together" in its own process.
RUNNER = """
import multiprocessing, sys, time
def late(work):
    time.sleep(0.5)  # A forked child gets its uprobes only after it has started.
    work()
if __name__ == "__main__":
    if sys.argv[1] == "together":
        one(), other()
    for work in (one, other) * (sys.argv[1] != "together"):
        child = multiprocessing.get_context(sys.argv[1]).Process(target=late, args=[work])
        child.start()
        child.join()
"""

# How the children are started, the program, and the severity of its inversion if that is above info.
PROGRAMS = {
    "globals": ("spawn", "error", """
        from bank import audit, ledger as book
        def one(): bank.in_thread(bank.post)
        def other():
            with audit, book: pass
    """),
    "class variables": ("fork", "error", """
        def one(): bank.in_thread(bank.Registry().add)
        def other():
            with bank.Registry.second, bank.Registry.first: pass
    """),
    "a module's one instance": ("spawn", "error", """
        class Cache:
            def __init__(self): self.lock = threading.Lock()
            def flush(self):
                with self.lock, bank.audit: pass
            def reload(self):
                with bank.audit, self.lock: pass
        cache = Cache()
        def one(): bank.in_thread(cache.flush)
        def other(): cache.reload()
    """),
    "a ring of three": ("forkserver", "error", """
        def close():
            with bank.gate, bank.ledger: pass
        def one(): bank.in_thread(bank.post)
        def other():
            with bank.audit, bank.gate: pass
            bank.in_thread(close)
    """),
    "a static mutex and the GIL": ("spawn", "error", """
        def one(): ctypes.PyDLL(f"{HERE}/native.so").lookup()
        def other(): bank.in_thread(ctypes.CDLL(f"{HERE}/native.so").notify)
    """),
    "an inherited object": ("fork", "error", """
        account = bank.Account()
        with account.lock: pass
        with account.history: pass
        def one(): bank.in_thread(account.deposit)
        def other(): account.report()
    """),
    "an object that the parent never locked": ("fork", "warning", """
        account = bank.Account()
        def one(): bank.in_thread(account.deposit)
        def other(): account.report()
    """),
    "main threads only": ("fork", None, """
        def one(): bank.post()
        def other():
            with bank.audit, bank.ledger: pass
    """),
    "one helper thread in each": ("fork", None, """
        def serve():
            bank.post()
            with bank.audit, bank.ledger: pass
        def one(): bank.in_thread(serve)
        def other(): bank.in_thread(serve)
    """),
    "a global gate": ("spawn", None, """
        def post():
            with bank.gate: bank.post()
        def one(): bank.in_thread(post)
        def other():
            with bank.gate, bank.audit, bank.ledger: pass
    """),
    "a gate in an object": ("spawn", None, """
        class Store:
            def __init__(self): self.lock = threading.Lock()
            def post(self):
                with self.lock: bank.post()
            def review(self):
                with self.lock, bank.audit, bank.ledger: pass
        stores = [Store()]
        def one(): bank.in_thread(stores[0].post)
        def other(): stores[0].review()
    """),
    "objects of their own": ("spawn", None, """
        def one(): bank.in_thread(bank.Account().deposit)
        def other(): bank.Account().report()
    """),
    "locals that hide globals": ("spawn", None, """
        from bank import audit, ledger
        def review(audit,
                   ledger):
            with audit, ledger: pass
        def one(): bank.in_thread(bank.post)
        def other():
            review(threading.Lock(), threading.Lock())
            audit, ledger = threading.Lock(), threading.Lock()
            with audit, ledger: pass
    """),
    "modules of one name": ("spawn", None, """
        def one(): bank.in_thread(bank.post)
        def other():
            from branch import bank as second
            with second.audit, second.ledger: pass
    """),
    "statics of one name": ("spawn", None, """
        def one(): ctypes.PyDLL(f"{HERE}/native.so").lookup()
        def other(): bank.in_thread(ctypes.CDLL(f"{HERE}/second.so").notify)
    """),
}  # fmt: skip


def write(folder, source, name="program.py"):
    (folder / "branch").mkdir(exist_ok=True)
    script(folder, BANK, "bank.py"), script(folder, BANK, "branch/bank.py")
    if ".so" in source:
        library(folder, NATIVE, name="native.c"), library(folder, NATIVE + "int more;", name="second.c")
    head = f"import ctypes, threading\nimport bank\nHERE = {str(folder)!r}\n"
    return script(folder, head + source, name)


def inversions(report):
    return [each for each in findings(report) if each["kind"] == INVERSION]


@FULL
@pytest.mark.both_sources
@pytest.mark.parametrize("name", PROGRAMS)
def test_children_get_the_verdict_of_one_process(tmp_path, name):
    start, severity, source = PROGRAMS[name]
    program = write(tmp_path, textwrap.dedent(source) + RUNNER)
    recorded = record(tmp_path, sys.executable, program, start)
    found = inversions(recorded.json)
    assert (recorded.status, [each["severity"] for each in found]) == (0, [severity] * bool(severity)), (
        recorded.stderr
    )
    if severity:
        assert len({side["process"] for side in found[0]["evidence"]}) == 2
        assert "different processes" in found[0]["notes"][0]
        together = record(tmp_path, sys.executable, program, "together")
        assert [each["id"] for each in inversions(together.json)] == [found[0]["id"]]


@pytest.mark.matrix
@pytest.mark.parametrize("build", ["conda-3.10", "conda-3.14", "conda-3.14t"])
def test_globals_are_joined_on_other_pythons(tmp_path, build):
    program = write(tmp_path, textwrap.dedent(PROGRAMS["globals"][2]) + RUNNER)
    recorded = record(tmp_path, python_for(build), program, "spawn")
    assert [each["severity"] for each in inversions(recorded.json)] == ["error"], recorded.stderr


@FULL
@pytest.mark.parametrize(("second", "expected"), [("program.py", ["error"]), ("unrelated.py", [])])
def test_several_traces_are_joined_if_they_ran_one_program(tmp_path, second, expected):
    source = textwrap.dedent(PROGRAMS["globals"][2]) + "import sys\nglobals()[sys.argv[1]]()\n"
    runs = (write(tmp_path, source), "one"), (write(tmp_path, source, second), "other")
    traces = [record(tmp_path, sys.executable, *run).path for run in runs]
    assert [each["severity"] for each in inversions(gilscope.load(*traces).to_dict())] == expected


TESTS = """
import pytest
@pytest.mark.xdist_group("one")
def test_post(): one()
@pytest.mark.xdist_group("other")
def test_review(): other()
"""


def run_pytest(folder, *flags):
    command = (
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "gilscope.pytest_plugin",
        "-p",
        "xdist.plugin",
        "--gilscope",
    )
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TMPDIR": str(folder)}
    return subprocess.run(
        [*command, *flags],
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        check=False,
    )


@pytest.mark.parametrize("name", ["globals", pytest.param("a static mutex and the GIL", marks=FULL)])
def test_two_tests_in_two_workers_fail_the_run(tmp_path, name):
    write(tmp_path, textwrap.dedent(PROGRAMS[name][2]) + TESTS, "test_bank.py")
    done = run_pytest(tmp_path, "-n", "2", "--dist", "loadgroup", "--gilscope-output=tests.gilscope")
    [found] = inversions(gilscope.load(tmp_path / "tests.gilscope").to_dict())
    assert (done.returncode, f"FAILED gilscope::{found['id']}" in done.stdout) == (1, True), done.stdout
    tests = {(re.search(r"::(\w+)", side["label"])[1], side["process"]) for side in found["evidence"]}
    assert sorted(test for test, _ in tests) == ["test_post", "test_review"]
    assert len({process for _, process in tests}) == 2
