"""Newer Debians' own Python and glibc, and a build that BOLT has rearranged. BUILDS has these too."""

from dataclasses import replace

import pytest

from tests.live.harness import PROGRAMS, library, record, run, script
from tests.live.hung_jobs import WAYS, Answer, engine_environment  # noqa: F401
from tests.live.test_hang_kinds import ANSWERS, BY_DUMP, PYTHONS, command, marks_of
from tests.pythons import NEWER_SYSTEMS, build, python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]

ORDERS = PROGRAMS / "python_lock_orders.py"
BLOCKING_WAYS = "calls", "arguments", "bound", "blocks", "conditions"
NATIVE_HANGS = {
    "join_with_gil": "print('ready', flush=True); library.join_with_gil()",
    "initialize_once": """
threading.Thread(target=library.initialize_once).start()
while not library.has_begun(): pass
print('ready', flush=True); library.initialize_once()""",
}


def has_missed_holds(recorded):
    return any(each["missed_holds"] for each in recorded.json["processes"])


@pytest.mark.parametrize("python", [*NEWER_SYSTEMS, build("debian-sid-3.15"), build("conda-3.15")])
def test_an_inversion_is_found_however_the_methods_are_called(tmp_path, python):
    recorded = record(tmp_path, python_for(python), ORDERS, *BLOCKING_WAYS, "tries")
    threads = [each["evidence"][0]["thread"] for each in recorded.findings("error")]
    assert sorted(threads) == sorted(BLOCKING_WAYS), recorded.stderr
    assert [lock["acquisitions"] for lock in recorded.json["locks"]].count(100) == 12
    assert not has_missed_holds(recorded)


@pytest.mark.parametrize("python", [build("debian-sid-3.15"), build("conda-3.15")])
@pytest.mark.ebpf_only
def test_each_hold_of_a_buffered_files_lock_is_seen(tmp_path, python):
    source = "file = open('/dev/null', 'wb')\nfor _ in range(777): file.write(b'x')\nimport os; os._exit(0)"
    recorded = record(tmp_path, python_for(python), "-c", source)
    assert [lock for lock in recorded.json["locks"] if lock["acquisitions"] == 777], recorded.stderr
    assert not has_missed_holds(recorded)


@pytest.mark.parametrize("missed", ["acquire", "release"])
def test_holds_that_no_probe_sees_fail_the_gate(tmp_path, missed):
    """The program changes the lock's byte itself, as an unknown inlined copy of the method would."""
    source = f"""
        import ctypes, threading
        lock = threading.Lock()
        state = ctypes.c_uint8.from_address(id(lock) + object.__basicsize__)
        def acquire(): state.value = 1
        def release(): state.value = 0
        for _ in range(3):
            {"acquire(); lock.release()" if missed == "acquire" else "lock.acquire(); release()"}
    """
    recorded = record(
        tmp_path, python_for("debian-13"), script(tmp_path, source), flags=("--fail-on", "error")
    )
    assert recorded.status == 1, recorded.stderr
    text = " ".join(recorded.stderr.split())
    assert "acquires and releases did not balance" in text
    assert "--fail-on: holds of Python's locks were missed" in text
    assert run("report", "--fail-on", "error", recorded.path).returncode == 1


@pytest.mark.parametrize("python", [build("debian-13"), build("conda-3.14t"), build("debian-sid-3.15")])
def test_locks_that_threads_fight_over_and_pass_on_do_balance(tmp_path, python):
    source = """
        import concurrent.futures, os, queue, threading, time
        lock, baton, items, file = threading.Lock(), threading.Lock(), queue.Queue(2), open(os.devnull, "w")
        def work(number):
            end = time.monotonic() + 2
            while time.monotonic() < end:
                with lock:
                    print(number, file=file, flush=True)
                if lock.acquire(timeout=0.0001):
                    lock.release()
                if not baton.acquire(False):
                    try: baton.release()
                    except RuntimeError: pass
                items.put(number), items.get()
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    """
    # The limit closes and opens windows in the midst of all that.
    recorded = record(tmp_path, python_for(python), script(tmp_path, source), flags=("--max-overhead", 50))
    assert recorded.status == 0, recorded.stderr
    assert not has_missed_holds(recorded)


@pytest.fixture(scope="module")
def native_hangs(tmp_path_factory):
    return library(tmp_path_factory.mktemp("hangs"), (PROGRAMS / "native_hangs.cc").read_text())


@pytest.mark.parametrize("python", [*NEWER_SYSTEMS[:2], pytest.param("debian", marks=pytest.mark.full)])
@pytest.mark.parametrize("way", ["dump", pytest.param("record", marks=pytest.mark.full)])
@pytest.mark.parametrize("function", NATIVE_HANGS)
def test_a_deadlock_through_a_join_or_a_call_once_is_found(tmp_path, native_hangs, python, way, function):
    source = f"import ctypes, sys, threading; library = ctypes.PyDLL(sys.argv[1])\n{NATIVE_HANGS[function]}"
    answer = Answer("deadlock", ("MainThread",), (function,), ("the GIL",))
    WAYS[way](tmp_path, (python_for(python), "-c", source, native_hangs), answer)


@pytest.mark.full
@pytest.mark.parametrize(
    ("python", "way"),
    [
        pytest.param(*each.values, "record" if each.id == "debian-sid" else "dump", marks=each.marks)
        for each in NEWER_SYSTEMS
    ],
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=marks_of(name)) for name in ANSWERS if name not in PYTHONS]
)
def test_each_kind_of_hang_is_explained(tmp_path, engine_environment, python, way, name):  # noqa: F811
    answer = (way == "dump" and BY_DUMP.get(name)) or ANSWERS[name]
    if name == "native atfork_join":  # From 3.13, fork keeps new threads out before they ask for the GIL.
        answer = replace(answer, words=("inferred",))
    WAYS[way](tmp_path, command(name, python), answer, env=engine_environment)
