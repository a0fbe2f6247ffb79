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
    assert gil_of(recorded)["summed_waits"] >= limit * int(recorded.stdout) / 4
    assert gil_of(recorded)["wait_max_ns"] > 290e6
    assert any("hog" in functions(each) for each in recorded.findings() if each["kind"] == "gil-hog")
    recorded.trace.export("html", page := tmp_path / "page.html")
    assert ("of short waits for the GIL were only summed" in page.read_text()) == bool(limit)
