"""What watches a server without end keeps no more after an hour than after a minute, and misses nothing."""

from collections import deque
from dataclasses import replace

import numpy as np
import pytest
from gilscope.analysis.findings import find_all
from gilscope.analysis.run import Live, analyze
from gilscope.tracefile.events import ADDRESS_BITS, EVENT, ORDER, Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.reader import open_trace
from gilscope.tracefile.records import Coverage, Gap, LockName
from gilscope.tracefile.writer import TraceWriter

from gilscope.base import output
from gilscope.live_findings import _LatestSnapshots
from tests.analysis.history import GIL, MS, US, History, Lock, S

PROVEN = {"flags": Flag.PROVEN, "held_flags": Flag.PROVEN}


class Server(History):
    """Every few seconds it starts threads with locks of their own, forks a child, and loses an event."""

    STEP = 3 * S

    def __init__(self, sink):
        super().__init__()
        self.sink, self.now, self.births = sink, 0, 0
        self.unbroken_since = None  # if set, no event is lost and one window stays open
        self.main, self.shared = self.thread("main"), self.lock("shared")
        self.take, self.ask = self.site("take app.py:1"), self.site("ask app.py:2")
        sink.add(self.processes[0])

    def born(self, address):
        self.births += 1
        return Lock(address | self.births << ADDRESS_BITS, Kind.PY_LOCK), self.births

    def serve(self, steps):
        for _ in range(steps):
            if self.unbroken_since is None:
                self.add(Gap(None, "the ring buffer overflowed", self.now + 1, self.now + 2, 1))
            for number in range(20):
                self.request(self.thread("request"), self.now + (number + 1) * MS, 0x900000 + 64 * number)
            child = self.process(start=self.now + S, end=self.now + 2 * S, parent=1)
            self.add(self.processes[-1])
            self.add(LockName(child, self.shared.key, "shared"))
            self.add(Coverage(child, Level.LOCKS, self.now + S, self.now + 2 * S))
            self.event(Type.FORK, self.now + S, self.main, site=self.take, arg=child)
            self.request(
                self.thread("child", child), self.now + S + MS, 0x900000, self.site("handle app.py:3")
            )
            yield self.send()

    def request(self, thread, time, address, site=None):
        (own, birth), take, ask = self.born(address), site or self.take, site or self.ask
        self.event(Type.THREAD_START, time, thread)
        self.wait(thread, GIL, time + 1, time + US)
        self.hold(thread, GIL, time + US, time + 90 * US)
        self.hold(thread, self.shared, time + 2 * US, time + 50 * US, take)
        self.hold(thread, own, time + 3 * US, time + 40 * US, ask)
        self.order(time + 3 * US, thread, self.shared, own, take, ask, birth=birth, **PROVEN)
        self.event(Type.THROW, time + 60 * US, thread, site=ask)
        self.event(Type.THREAD_EXIT, time + 100 * US, thread)

    def send(self):
        for record in self.records:
            self.sink.add(record)
        self.sink.add_orders(np.array(self.orders, ORDER))
        self.sink.add_events(np.array(sorted(self.events), EVENT))
        self.sink.add(Coverage(1, Level.LOCKS, self.unbroken_since or self.now, self.now + self.STEP - MS))
        self.now += self.STEP
        self.sink.add(Coverage(1, Level.WAITS, 0, self.now))
        self.records, self.events, self.orders = [], [], []

    def begin_inversions(self):
        """One side of two bugs. In the second, the path leads through a lock that is then freed."""
        self.a, self.b, self.c, self.d = (self.lock(name) for name in "abcd")
        early, (between, birth) = self.thread("early"), self.born(0x900000)
        for lock in self.a, self.b, self.c, self.d:
            self.hold(early, lock, 10, 20)
        self.order(10, early, self.a, self.b, self.site("take_a"), self.site("ask_b"))
        self.order(20, early, self.c, between, self.site("take_c"), self.site("ask_x"), birth=birth, **PROVEN)
        other = self.thread("other")
        self.order(
            30, other, between, self.d, self.site("take_x"), self.site("ask_d"), held_birth=birth, **PROVEN
        )
        for thread in early, other:
            self.event(Type.THREAD_EXIT, 50, thread)

    def finish_inversions(self):
        self.order(self.now + 10, self.main, self.b, self.a, self.site("take_b"), self.site("ask_a"))
        self.order(self.now + 20, self.main, self.d, self.c, self.site("take_d"), self.site("ask_c"))
        self.send()


def retained(root):
    """Counts the entries of every container and array that can be reached from an object."""
    total, seen, pending = 0, set(), [root]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, np.ndarray):
            total += len(item)
        elif isinstance(item, dict | list | tuple | set | frozenset | deque):
            total += len(item)
            pending += item.values() if isinstance(item, dict) else item
        elif type(item).__module__.startswith("gilscope") and not isinstance(item, int):
            names = [*getattr(item, "__dict__", ()), *getattr(item, "__slots__", ())]
            pending += (getattr(item, name) for name in names)
    return total


def inversions(run):
    return {(f.severity, *sorted(e.stack[0].function for e in f.evidence)) for f in find_all(run)}


BOTH = {
    ("error", "ask_a", "ask_b", "take_a", "take_b"),
    ("error", "ask_c", "ask_d", "ask_x", "take_c", "take_d", "take_x"),
}


def test_the_live_analysis_stays_flat_and_old_orders_still_complete_a_cycle():
    live = Live(History().header)
    server, sizes = Server(live), []
    server.begin_inversions()
    for _ in server.serve(50):
        run = live.read()
        sizes.append(retained(live))
        # Its figures are about the right threads, though they have been numbered anew.
        busy = [thread for thread in run.threads if thread.gil_hold_ns]
        assert {(thread.name, thread.gil_hold_ns) for thread in busy} == {
            ("request", 89 * US),
            ("child", 89 * US),
        }
        assert {thread.tid for thread in busy} == {server.tid(server._threads - n) for n in range(21)}
        assert not find_all(run)
    assert max(sizes[35:]) <= max(sizes[15:30])
    server.finish_inversions()
    assert inversions(live.read()) == BOTH


def test_a_wait_and_a_hold_that_outlast_the_forgetting_keep_their_threads_and_stack():
    live = Live(History().header)
    server = Server(live)
    for _ in server.serve(3):
        live.read()
    lock, holder, waiter = server.lock("slow"), server.thread("holder"), server.thread("waiter")
    server.hold(holder, lock, server.now + 10, site=server.site("keep"))
    server.wait(waiter, lock, server.now + 20)
    server.unbroken_since = server.now
    for _ in server.serve(12):
        run = live.read()
    row = run.blame[0]
    assert (run.threads[row.holder].name, run.threads[row.waiter].name) == ("holder", "waiter")
    assert (run.locks[row.lock].name, run.sites[row.site].frames[0].function) == ("slow", "keep")


def test_the_search_for_deadlocks_stays_flat():
    sink = _LatestSnapshots(History().header)
    sizes = [retained(sink) for _ in Server(sink).serve(50)]
    assert max(sizes[35:]) <= max(sizes[15:30])
    first = sink.threads[1]
    sink.add(replace(first, id=2, name="a late record of a thread that is long gone"))
    assert 2 not in sink.threads


def test_the_flight_recorder_stays_flat_and_old_orders_still_complete_a_cycle(tmp_path):
    path, sizes, kept = tmp_path / "trace", [], []
    with output.create(path) as file:
        writer = TraceWriter(file, History().header, keep_last=S)
        server = Server(writer)
        server.begin_inversions()
        for _ in server.serve(80):
            writer.flush()
            sizes.append(path.stat().st_size)
            kept.append(retained(writer))
        server.finish_inversions()
        writer.flush()
        assert inversions(analyze([open_trace(path)])) == BOTH
    assert max(kept[60:]) <= max(kept[25:45])
    assert max(sizes[60:]) == pytest.approx(max(sizes[25:45]), rel=0.05)
