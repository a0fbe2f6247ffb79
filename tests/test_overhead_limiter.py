"""The arithmetic of --max-overhead, for a process that hits its probes at a steady rate."""

import time

import pytest
from gilscope.tracer.sources.ebpf.overhead import OverheadLimiter, Usage

HIT_NS, TICK_NS = 2_000, 5_000_000


class FakeProbes:
    def __init__(self, hits_per_tick, sleeps_per_tick=0):
        self.hits_per_tick, self.total, self.is_open, self.windows = hits_per_tick, 0, False, 0
        self.sleeps_per_tick, self.sleeps = sleeps_per_tick, 0

    def usage(self):
        return None if self.total is None else Usage(self.total, self.sleeps)

    def open_window(self):
        self.windows += not self.is_open
        self.is_open = True

    def close_window(self):
        self.is_open = False


def run(limiter, processes, ticks):
    start = time.monotonic_ns()
    for tick in range(1, ticks + 1):
        for process in processes:
            process.total += process.hits_per_tick * process.is_open
            process.sleeps += process.sleeps_per_tick
        any_open = limiter.settle(start + tick * TICK_NS)
    return any_open


@pytest.mark.parametrize("percent", [2, 10, 40])
@pytest.mark.parametrize("hits_per_tick", [1_000, 2_500, 50_000])
def test_windows_cost_half_the_limit_and_are_few(percent, hits_per_tick):
    limiter, process, ticks = OverheadLimiter(percent, HIT_NS), FakeProbes(hits_per_tick), 200_000
    limiter.add(process)
    run(limiter, [process], ticks)
    assert 100 * process.total * HIT_NS / (ticks * TICK_NS) == pytest.approx(percent / 2, rel=0.02)
    assert 1 < process.windows <= ticks * TICK_NS / 0.6e9 + 1


@pytest.mark.parametrize(("sleeps_percent", "windows_percent"), [(4, 3), (8, 1), (10, 0.5), (40, 0.5)])
def test_sleeps_are_paid_for_first_but_never_end_all_windows(sleeps_percent, windows_percent):
    sleeps_per_tick = TICK_NS * sleeps_percent // 100 // HIT_NS
    limiter, process, ticks = OverheadLimiter(10, HIT_NS), FakeProbes(2_500, sleeps_per_tick), 200_000
    limiter.add(process)
    run(limiter, [process], ticks)
    assert 100 * process.total * HIT_NS / (ticks * TICK_NS) == pytest.approx(windows_percent, rel=0.02)


def test_a_quiet_process_is_watched_throughout_beside_a_busy_one():
    limiter, quiet, busy = OverheadLimiter(10, HIT_NS), FakeProbes(100), FakeProbes(2_500)
    limiter.add(quiet)
    limiter.add(busy)
    assert run(limiter, [quiet, busy], 1_000)
    assert (quiet.windows, quiet.total) == (1, 100_000)
    assert busy.windows > 1


def test_without_a_limit_the_one_window_stays_open_and_needs_no_attention():
    limiter, process = OverheadLimiter(0, 0), FakeProbes(50_000)
    limiter.add(process)
    assert not run(limiter, [process], 100)
    assert (process.is_open, process.windows) == (True, 1)


def test_a_process_that_has_ended_is_forgotten():
    limiter, process = OverheadLimiter(10, HIT_NS), FakeProbes(0)
    limiter.add(process)
    process.total = None
    assert not limiter.settle(time.monotonic_ns())
