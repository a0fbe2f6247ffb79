"""Under --max-overhead, a process that hands over the GIL all the time has most waits only summed."""

import pytest

from tests.live.harness import functions, record, script
from tests.machine import SLOWDOWN
from tests.pythons import python_for

pytestmark = pytest.mark.live

# It prints how often the kernel says that its threads slept.
CHATTER = """
    import ctypes, resource, sys, threading, time
    libc, end = ctypes.CDLL(None), time.monotonic() + float(sys.argv[1])

    def chat():
        while time.monotonic() < end:
            sum(range(2000))
            libc.getpid()

    def hog():
        ctypes.PyDLL(None).usleep(300_000)

    threads = [threading.Thread(target=chat, name=f"chat-{n}") for n in range(4)]
    for thread in threads:
        thread.start()
    time.sleep(float(sys.argv[1]) / 2)
    hog()
    for thread in threads:
        thread.join()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw)
"""

# It takes the mutex inside the GIL's struct for good, so every thread sleeps on that, with no timeout.
JAMMED = """
    import ctypes, struct, sys, threading, time
    libc = ctypes.CDLL(None)

    def chat():
        while True:
            sum(range(2000))
            libc.getpid()

    sys.setswitchinterval(0.0048765)
    runtime = ctypes.addressof(ctypes.c_char.in_dll(libc, "_PyRuntime"))
    gil = runtime + ctypes.string_at(runtime, 4096).index(struct.pack("Q", 4876))
    for n in range(4):
        threading.Thread(target=chat, name=f"chat-{n}").start()
    time.sleep(0.5)
    libc.pthread_mutex_lock(ctypes.c_void_p(gil + 80))
"""


@pytest.fixture(scope="module", params=[0, 1])
def limit(request):
    return request.param


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, limit):
    folder, flags = tmp_path_factory.mktemp("summed"), ("--level", "waits", "--max-overhead", limit)
    return record(folder, python_for("debian"), script(folder, CHATTER), 2 * SLOWDOWN**0.5, flags=flags)


def gil_of(recorded):
    [gil] = (lock for lock in recorded.json["locks"] if lock["kind"] == "gil")
    return gil


@pytest.mark.core
def test_no_wait_goes_uncounted(recorded, limit):
    slept, report, gil = int(recorded.stdout), recorded.json, gil_of(recorded)
    assert ("were only summed" in recorded.stderr) == (gil["summed_waits"] > 0)
    assert limit or not gil["summed_waits"]
    polls = gil["wait_ns"] / 5e6  # A long wait is one request, and many sleeps.
    assert 0.95 * slept - polls < gil["contended"] <= slept
    assert sum(row["wait_ns"] for row in report["blame"] if row["lock_id"] == gil["id"]) == gil["wait_ns"]
    assert sum(row["total_ns"] for row in report["waits"] if row["lock_id"] == gil["id"]) == gil["wait_ns"]
    assert all(thread["unwatched_ns"] >= 0 for thread in report["threads"])


def test_most_are_summed_and_a_long_one_is_still_explained(recorded, limit, tmp_path):
    """This needs a real CPU. Under emulation few waits are short, and a waiter's polls lie far apart."""
    assert gil_of(recorded)["summed_waits"] >= limit * int(recorded.stdout) / 2
    assert gil_of(recorded)["wait_max_ns"] > 290e6
    assert any("hog" in functions(each) for each in recorded.findings() if each["kind"] == "gil-hog")
    recorded.trace.export("html", page := tmp_path / "page.html")
    assert ("of short waits for the GIL were only summed" in page.read_text()) == bool(limit)


def test_a_wait_that_was_left_out_and_never_ends_is_recorded(tmp_path):
    flags = "--level", "waits", "--max-overhead", 1, "--duration", 3, "--grace", 0
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, JAMMED), flags=flags)
    threads = recorded.trace.threads
    waited = threads.gil_wait_ns / (threads.end_ns - threads.start_ns)
    # One of them may have had the GIL, and a holder's sleep in the GIL's own code is no wait for it.
    assert (waited > 0.5).sum() >= 4, recorded.stderr
