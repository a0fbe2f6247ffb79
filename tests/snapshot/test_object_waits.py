"""What a snapshot says of waits on the standard library's objects, on every build."""

import pytest
from gilscope.tracefile.resources import Resource, Scope

from tests.pythons import BUILDS, python_for
from tests.snapshot.stuck import PROGRAMS, running, settled, target_of, until


@pytest.fixture(scope="module", params=BUILDS)
def python(request):
    return python_for(request.param)


@pytest.fixture(scope="module")
def view(python):
    with running(python, PROGRAMS / "object_waits.py") as process, target_of(process.pid) as target:
        settled(target)
        return settled(target)


def need_of(view, name):
    """A thread's only need: its resource, its scope, and the names of its releasers."""
    (need,) = view.states[name].needs
    names = {thread.tid: name for name, thread in view.threads.items()}
    return need.resource, need.scope, {names[releaser.tid] for releaser in need.releasers}


def functions(view, name):
    return {frame.function.rpartition(".")[2] for frame in view.python(name)}


def test_the_outermost_primitive_names_the_wait(view):
    expected = {
        "get": (Resource.QUEUE_ITEM, "a queue.Queue"),
        "simple-get": (Resource.QUEUE_ITEM, "a queue.SimpleQueue"),
        "put": (Resource.QUEUE_ROOM, "a queue.Queue"),
        "all-done": (Resource.QUEUE_DONE, "a queue.Queue"),
        "event": (Resource.EVENT, "a threading.Event"),
        "condition": (Resource.CONDITION, "a threading.Condition"),
        "semaphore": (Resource.CONDITION, "a threading.Semaphore"),
        "barrier": (Resource.CONDITION, "a threading.Barrier"),
        "unrelated_0": (Resource.QUEUE_ITEM, "a queue.SimpleQueue"),
    }
    found = {name: [(n.resource, n.name, n.scope) for n in view.states[name].needs] for name in expected}
    assert found == {name: [(*need, Scope.PYTHON_THREADS)] for name, need in expected.items()}
    assert view.states["lock"].needs == ()


def test_a_running_future_needs_its_worker_and_a_queued_one_any_of_its_pool(view):
    workers = {"pool_0", "pool_1"}
    assert sorted([need_of(view, "running"), need_of(view, "also-running")], key=str) == [
        (Resource.FUTURE, Scope.NOBODY, {worker}) for worker in sorted(workers)
    ]
    assert need_of(view, "queued") == (Resource.FUTURE, Scope.NOBODY, workers)


@pytest.mark.parametrize("name", ["ownerless", "several", "as-completed"])
def test_any_thread_may_finish_other_futures_and_busy_workers_are_likely_to(view, name):
    resource, scope, releasers = need_of(view, name)
    assert (resource, scope) == (Resource.FUTURE, Scope.PYTHON_THREADS)
    assert {"pool_0", "pool_1"} <= releasers
    assert "unrelated_0" not in releasers


def test_a_pool_of_processes_gives_results_through_one_thread(view):
    found = {name: need_of(view, name) for name in ("in-process", "apply", "imap")}
    assert {need[:2] for need in found.values()} == {(Resource.FUTURE, Scope.NOBODY)}
    (manager,), (handler,), (other_handler,) = (need[2] for need in found.values())
    assert functions(view, manager) & {"wait_result_broken_or_wakeup", "_queue_management_worker"}
    assert "_handle_results" in functions(view, handler) & functions(view, other_handler)
    assert handler != other_handler


def test_a_coroutine_needs_the_thread_of_its_loop(view):
    for name in ("stuck-loop", "on-stuck-loop"):
        assert need_of(view, name) == (Resource.EVENT_LOOP, Scope.NOBODY, {"stuck-loop"})
    assert need_of(view, "on-free-loop") == (Resource.FUTURE, Scope.NOBODY, {"free-loop"})


EXITING = """
import threading
never = threading.Event()
threading.Thread(name="daemon", target=never.wait, daemon=True).start()
threading.Thread(name="brief", target=int).start()
threading.Thread(name="lasting", target=never.wait).start()
print("ready", flush=True)
"""


def test_the_exit_joins_the_thread_that_is_no_daemon(python):
    with running(python, "-c", EXITING) as process, target_of(process.pid) as target:
        view = settled(target)
        assert view.wait("MainThread").inferred == (target.interpreter.version >= (3, 13))
    assert view.holder("MainThread") == "lasting"
    assert view.states["MainThread"].needs == ()
    assert {name for name, state in view.states.items() if state.daemon} == {"daemon"}


FORKED = """
import os, time
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
pool.submit(int).result()
time.sleep(0.05)
if child := os.fork():
    print("ready", child, sep="\\n", flush=True)
    os.wait()
pool.submit(int).result()
"""


def test_nobody_runs_a_task_in_a_forked_child(python):
    with running(python, "-c", FORKED) as process, target_of(int(process.stdout.readline())) as target:
        view = until(target, lambda view: view.states.get("MainThread") and view.states["MainThread"].needs)
    assert need_of(view, "MainThread") == (Resource.FUTURE, Scope.NOBODY, set())
