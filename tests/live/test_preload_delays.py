"""The preloaded library tells a GIL holder's sleep from its waits for a CPU, when one hold has both."""

import pytest

from tests.live.harness import library, record, script
from tests.live.test_preload import PRELOAD
from tests.pythons import python_for

NATIVE = """
    #include <atomic>
    #include <chrono>
    #include <mutex>
    #include <thread>
    #include <sched.h>
    #include <sys/resource.h>
    #include <unistd.h>
    using namespace std::chrono;

    std::mutex shared;

    static void pin(int cpu) {
        cpu_set_t set;
        CPU_ZERO(&set);
        CPU_SET(cpu, &set);
        sched_setaffinity(0, sizeof(set), &set);
    }

    static long preemptions() {
        rusage usage;
        getrusage(RUSAGE_THREAD, &usage);
        return usage.ru_nivcsw;
    }

    static void be_preempted_once() {
        std::atomic<bool> is_done{false};
        pin(sched_getcpu());
        std::thread rival([&] { while (!is_done) sched_yield(); });
        for (long before = preemptions(); preemptions() == before;) sched_yield();
        is_done = true;
        rival.join();
    }

    // For 300 ms, takes short naps, and has to wait for its CPU after each.
    static void starve() {
        auto end = steady_clock::now() + 300ms;
        sched_param none{};
        pin(sched_getcpu());
        for (int i = 0; i < 2; i++)
            std::thread([=] { while (steady_clock::now() < end) {} }).detach();
        sched_setscheduler(0, SCHED_IDLE, &none);
        while (steady_clock::now() < end) {
            usleep(1);
            for (auto later = steady_clock::now() + 200us; steady_clock::now() < later;) {}
        }
    }

    static void wait_behind(void (*work)()) {
        std::atomic<bool> has_lock{false};
        std::thread([&has_lock, work] {
            shared.lock(), has_lock = true, work(), shared.unlock();
            pause();
        }).detach();
        while (!has_lock) usleep(100);
        shared.lock(), shared.unlock();
    }

    extern "C" {
    void blocks() { be_preempted_once(), wait_behind([] { usleep(400000); }); }
    void sleeps() { be_preempted_once(), usleep(400000); }
    void wakes_without_a_cpu() { starve(); }
    void blocks_behind_a_starved_thread() { wait_behind(starve); }
    }
"""
PROGRAM = """
    import ctypes, sys, threading, time
    def tick():
        while True:
            time.sleep(0.001)
    threading.Thread(target=tick, daemon=True).start()
    time.sleep(0.05)
    getattr(ctypes.PyDLL(sys.argv[1]), sys.argv[2])()
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return library(tmp_path_factory.mktemp("delays"), NATIVE)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("blocks", {"blocked-holding-gil"}),
        pytest.param("sleeps", {"gil-hog"}, marks=pytest.mark.full),
        pytest.param("wakes_without_a_cpu", set(), marks=pytest.mark.full),
        pytest.param("blocks_behind_a_starved_thread", set(), marks=pytest.mark.full),
    ],
)
def test_only_time_with_a_cpu_or_asleep_is_the_holders_fault(tmp_path, native, function, expected):
    recorded = record(
        tmp_path, python_for("debian"), script(tmp_path, PROGRAM), native, function, flags=PRELOAD
    )
    kinds = {each["kind"] for each in recorded.findings()} & {"blocked-holding-gil", "gil-hog"}
    assert (kinds, recorded.status) == (expected, 0), recorded.stderr
