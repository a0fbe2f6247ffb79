"""With keep_last, old events go and all that is still needed stays."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gilscope.tracefile import retained, retained_sites
from gilscope.tracefile.events import Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.reader import open_trace
from gilscope.tracefile.records import Coverage, End, Frame, Gap, LockName, Process, Site, Thread
from gilscope.tracefile.writer import TraceWriter
from hypothesis import given, settings
from hypothesis import strategies as st

from gilscope.base import output
from gilscope.base.errors import TraceFileError
from tests.tracefile.made_up import HEADER, all_events, check_sound, event, order

KEEP_NS = 1000


class Flight:
    """Process 1, whose thread 1 ticks every 100 ns, and whose threads 2 and 3 do what a test says."""

    def __init__(self, path):
        self.path, self.now = path, 2000
        self.file = output.create(path, overwrite=True)
        self.writer = TraceWriter(self.file, HEADER, KEEP_NS)
        self.add(Process(1, 1, "main", 0), *(Thread(n, 1, n, n) for n in (1, 2, 3)))

    def add(self, *records):
        for record in records:
            self.writer.add(record)

    def do(self, *args, **fields):
        self.now += 1
        self.writer.add_events(event(self.now, *args, **fields))
        return self.now

    def tick(self, count=1):
        for _ in range(count):
            self.now += 99
            self.add(Coverage(1, Level.WAITS, 1000, self.do(Type.ENSURE)))
            self.writer.flush()

    def much_later(self):
        self.tick(45)
        self.writer.close(End(self.now, "done"))
        trace = open_trace(self.path)
        assert trace.warnings == []
        assert trace.kept_from == trace.end.kept_from
        check_sound(trace)
        return trace

    def retained_times(self):
        trace = self.much_later()
        return [time for time in all_events(trace)["time"].tolist() if time < trace.kept_from]


@pytest.fixture
def flight(tmp_path):
    flight = Flight(tmp_path / "trace")
    with flight.file:
        yield flight
        flight.writer.close(End(flight.now, "done"))
    assert list(tmp_path.iterdir()) == [flight.path]


def site(number):
    return Site(number, (Frame(f"f{number}"),))


def test_between_one_and_two_spans_are_kept_at_every_moment(flight):
    flight.tick(25)
    for _ in range(25):
        flight.tick()
        trace = open_trace(flight.path)
        assert KEEP_NS <= flight.now - trace.kept_from <= 2 * KEEP_NS + 200
        assert all_events(trace)["time"].tolist() == list(range(trace.kept_from + 99, flight.now + 1, 100))
        assert [(c.start, c.end) for c in trace.coverage.values()] == [(trace.kept_from, flight.now)]
    assert flight.path.stat().st_mode & 0o777 == 0o600


def test_a_reader_is_not_disturbed_by_later_cuts(flight):
    flight.tick(5)
    trace = open_trace(flight.path)
    flight.tick(30)
    assert len(all_events(trace)) == 5


def test_open_holds_and_waits_and_finalization_keep_their_times(flight):
    flight.do(Type.ACQUIRE, 2, 8)
    flight.do(Type.RELEASE, 2, 8)
    flight.do(Type.WAIT, 2, 16)
    kept = [flight.do(Type.ACQUIRE, 2, 16), flight.do(Type.FINALIZE)]
    flight.tick(15)
    kept += [flight.do(Type.ACQUIRE, 3, 16, flags=Flag.PENDING), flight.do(Type.WAIT, 3, 16)]
    kept += [flight.do(Type.THREAD_EXIT, 2)]
    assert flight.retained_times() == kept


def test_a_signal_ends_a_hold_only_in_its_own_process(flight):
    flight.add(Process(2, 9, "child", 0), Thread(9, 2, 9, 9))
    flight.do(Type.ACQUIRE, 2, 8, Kind.PY_LOCK)
    kept = [flight.do(Type.ACQUIRE, 9, 8, Kind.PY_LOCK)]
    flight.do(Type.RELEASE, 3, 8, Kind.PY_LOCK, flags=Flag.SIGNAL)
    kept += [flight.do(Type.ACQUIRE, thread, 16, Kind.RWLOCK, flags=Flag.SHARED) for thread in (2, 3)]
    assert flight.retained_times() == kept


def test_no_hold_is_retained_across_lost_events(flight):
    time = flight.do(Type.ACQUIRE, 2, 8)
    flight.add(Gap(1, "full", time + 1, time + 2, 5))
    assert flight.retained_times() == []


def test_no_hold_is_retained_out_of_a_closed_window(flight):
    time = flight.do(Type.ACQUIRE, 2, 8)
    flight.add(Coverage(1, Level.LOCKS, time - 1, time + 1))
    assert flight.retained_times() == []


def test_what_live_processes_may_need_stays_and_what_has_ended_goes(flight):
    flight.add(site(1), site(2), site(3), site(4), LockName(1, 8, "mine"), LockName(2, 8, "gone"))
    flight.add(Process(2, 8, "gone", 0, 1, end=2100), Thread(8, 2, 8, 8))
    flight.add(Process(3, 9, "ordered", 0, 2, end=2100), Thread(9, 3, 9, 9))
    for thread, number in ((2, 1), (8, 1), (8, 2), (8, 4)):
        flight.do(Type.THROW, thread, site=number)
    flight.do(Type.THREAD_EXIT, 2)
    flight.writer.add_orders(order(flight.now, 8, 16, 9, site=3))
    trace = flight.much_later()
    assert (set(trace.processes), set(trace.threads), set(trace.sites)) == ({1, 3}, {1, 3, 9}, {1, 3})
    assert trace.lock_names == {(1, 8): "mine"}
    assert len(trace.orders()) == 1


def test_the_file_stays_flat_while_processes_come_and_go(flight):
    sizes = []
    for n in range(10, 210):
        flight.add(Process(n, n, "worker", flight.now, 1, end=flight.now + 9), Thread(n, n, n, n), site(n))
        flight.do(Type.ACQUIRE, n, 8, site=n)
        flight.do(Type.THREAD_EXIT, n)
        flight.tick()
        sizes.append(flight.path.stat().st_size)
    assert max(sizes[140:]) < 1.1 * max(sizes[:70])


def test_a_name_or_a_stack_that_comes_after_its_process_was_dropped_does_not_stay(flight):
    flight.add(Process(2, 9, "gone", 0, 1, end=2100), Thread(9, 2, 9, 9))
    flight.do(Type.THROW, 9, site=7)
    flight.tick(45)
    flight.add(Thread(9, 2, 9, 9, name="late"), site(7))
    trace = flight.much_later()
    assert (set(trace.threads), set(trace.sites)) == ({1, 2, 3}, set())


def test_equal_requests_are_kept_once_and_whole(flight):
    for time, held in ((10, (1, 2)), (20, (1,)), (30, (1, 2))):
        flight.writer.add_orders(np.concatenate([order(time, 8, lock) for lock in held]))
    assert flight.much_later().orders()[["time", "held"]].tolist() == [(20, 1), (30, 1), (30, 2)]


def test_a_signals_orders_do_not_outlive_the_proof_that_it_is_one(flight):
    flight.writer.add_orders(np.concatenate([order(10, 8, 16), order(20, 16, 8), order(30, 16, 24)]))
    flight.do(Type.RELEASE, 2, 8, Kind.PY_LOCK, flags=Flag.SIGNAL)
    assert flight.much_later().orders()["time"].tolist() == [30]


def test_beyond_their_bounds_holds_and_stacks_go_with_a_gap(flight, monkeypatch):
    monkeypatch.setattr(retained, "MAX_OPEN_EVENTS", 2)
    monkeypatch.setattr(retained_sites, "MAX_SITE_BYTES", 200)
    for number in (1, 2, 3):
        flight.add(site(number))
        flight.do(Type.ACQUIRE, 2, 8 * number, site=1)
        flight.writer.flush()
    trace = flight.much_later()
    assert all_events(trace)["lock"][:3].tolist() == [16, 24, 0]
    assert set(trace.sites) == {1, 3}
    assert ["open holds" in trace.gaps[0].cause, "stacks" in trace.gaps[1].cause] == [True, True]


def test_beyond_the_bound_ended_processes_orders_go_first_then_the_oldest(flight):
    flight.add(Process(2, 9, "gone", 0, end=2100), Thread(9, 2, 9, 9))
    orders = np.repeat(order(10, 8, 16), retained.MAX_ORDERS + 2)
    orders["lock"] = orders["time"] = np.arange(len(orders))
    orders["thread"][-1] = 9
    flight.writer.add_orders(orders)
    trace = flight.much_later()
    assert np.array_equal(trace.orders(), orders[1:-1])
    assert ["too many lock orders" in gap.cause for gap in trace.gaps] == [True]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4)), max_size=40))
def test_what_is_retained_is_what_a_plain_replay_leaves_open(steps):
    state, holds, waits = retained.RetainedState(), {}, {}
    for time, (thread, lock, type) in enumerate(steps):
        state.add_events(event(time, type, thread, lock, flags=Flag.PENDING))
        if type == Type.WAIT:
            waits[thread] = lock, time
        elif type == Type.WOKEN or waits.get(thread, (None,))[0] == lock:
            waits.pop(thread, None)
        if type == Type.ACQUIRE:
            holds[thread, lock] = time
        elif type == Type.RELEASE:
            holds.pop((thread, lock), None)
    assert state._open["time"].tolist() == sorted([*holds.values(), *(time for _, time in waits.values())])


def test_a_file_that_took_the_traces_place_is_not_overwritten(flight):
    flight.path.unlink()
    flight.path.write_text("precious")
    with pytest.raises(TraceFileError, match="taken the place"):
        flight.tick(30)
    assert flight.path.read_text() == "precious"


def test_a_device_is_refused():
    with output.create(os.devnull) as file, pytest.raises(TraceFileError, match="pipe or a device"):
        TraceWriter(file, HEADER, KEEP_NS)


@pytest.mark.parametrize("ticks", [23, 57])
def test_all_that_was_flushed_opens_after_sigkill(tmp_path, ticks):
    program = """
import sys
from tests.tracefile.test_flight_recorder import Flight
flight = Flight(sys.argv[1])
while True:
    flight.tick()
    print(flight.now, flush=True)
"""
    command = [sys.executable, "-c", program, tmp_path / "trace"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as child:
        lines = [child.stdout.readline() for _ in range(ticks)]
        child.kill()
        flushed = int([*lines, *child.stdout][-1])
    trace = open_trace(tmp_path / "trace")
    times = all_events(trace)["time"]
    assert not trace.complete
    assert times[-1] >= flushed >= trace.kept_from + KEEP_NS - 100
    assert set(np.diff(times)) == {100}
