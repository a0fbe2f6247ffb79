"""Many threads, readers, locks and order rows: the cost follows the trace, and the totals stay exact."""

import json
import random
from collections import Counter
from io import StringIO

import numpy as np
import pytest
from gilscope.analysis.findings import find_all
from gilscope.analysis.metrics import large_blame, readers
from gilscope.analysis.report import from_run
from gilscope.analysis.timeline import order_selection, rows
from gilscope.analysis.views.exports import tables
from gilscope.analysis.views.json_report import to_json, write_json
from gilscope.analysis.views.text import render
from gilscope.tracefile.events import Flag
from gilscope.tracefile.graphs import NO_CYCLE, cycle_components
from gilscope.tracefile.kinds import Kind
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.analysis.history import GIL, MS, History

PROVEN = {"flags": Flag.PROVEN, "held_flags": Flag.PROVEN}


def queue(threads, lock=None, hold=100, h=None, process=1):
    """A boss holds the lock for as long as all the others together, who queue behind it."""
    h = h or History()
    lock = lock or h.lock("database", process=process)
    sites = [h.site(f"work{number} app.py:{number}") for number in range(3)]
    h.hold(h.thread("boss", process), lock, 0, threads * hold, site=sites[0])
    for number in range(threads):
        thread, turn = h.thread(f"t{number}", process), (threads + number) * hold + 10
        h.wait(thread, lock, 1 + number, turn)
        h.hold(thread, lock, turn, turn + hold - 10, site=sites[1 + number % 2])
    return h


def totals(run, *fields):
    found = Counter()
    for row in run.blame:
        found[tuple(getattr(row, field) for field in fields)] += row.wait_ns
    return found


@pytest.fixture
def small_limit(monkeypatch):
    def apply():
        monkeypatch.setattr(large_blame, "MAX_ROWS", 50)
        monkeypatch.setattr(large_blame, "_HOLDER_ROWS", 0)
        monkeypatch.setattr(rows, "_MIN_UNSUMMED_ROWS", 0)

    return apply


@pytest.mark.parametrize("cuts", [(), (70, 130, 200)])
def test_summed_blame_has_the_same_totals_by_waiter_stack_and_cause(small_limit, monkeypatch, cuts):
    monkeypatch.setattr("gilscope.analysis.run.rebatched", iter)
    exact = queue(80).run(cuts=cuts)
    small_limit()
    summed = queue(80).run(cuts=cuts)
    assert not any(row.summed for row in exact.blame)
    assert len(summed.blame) <= 4 * 80 < len(exact.blame) // 10
    fields = "lock", "waiter", "cause", "site"
    assert totals(summed, *fields) == totals(exact, *fields)
    assert totals(summed, "holder")[0,] == totals(exact, "holder")[0,]
    assert (summed.locks, summed.threads) == (exact.locks, exact.threads)


@pytest.mark.parametrize("lock", [None, GIL])
def test_the_rows_that_are_ever_worked_out_grow_no_faster_than_the_threads(monkeypatch, lock):
    made, add = [], rows.Tally.add
    monkeypatch.setattr(rows.Tally, "add", lambda self, new: (made.append(len(new)), add(self, new)))
    run = queue(4000, lock, hold=20 * MS).run()
    assert sum(made) < 100 * 4000  # of 8 million pairs
    assert sum(row.wait_ns for row in run.blame) == run.locks[0].wait_ns
    assert sum(len(hold.waiters) for hold in run.long_holds) < 30 * 4000


def test_long_holds_with_many_waiters_keep_their_length_and_cost(small_limit):
    exact = queue(80, GIL, hold=60 * MS).run()
    small_limit()
    summed = queue(80, GIL, hold=60 * MS).run()
    figures = [
        {(h.thread, h.longest_ns, h.cost_ns, h.count) for h in run.long_holds} for run in (exact, summed)
    ]
    assert figures[0] == figures[1]
    everyone = {hold.thread: hold.waiters for hold in exact.long_holds}
    assert all(hold.waiters <= everyone[hold.thread] for hold in summed.long_holds)
    assert all(hold.more_waiters == (hold.waiters != everyone[hold.thread]) for hold in summed.long_holds)
    assert any(hold.more_waiters for hold in summed.long_holds)


def test_many_small_queues_in_many_processes_are_summed_too():
    h = History()
    for _ in range(100):
        queue(30, h=h, process=h.process())
    run = h.run()
    assert len(run.blame) < 5 * len(run.threads)
    assert totals(run, "lock") == {(lock.id,): lock.wait_ns for lock in run.locks}


def test_many_readers_are_blamed_as_one(monkeypatch):
    h = History()
    lock = h.lock("table", Kind.RWLOCK)
    for number in range(40):
        h.hold(h.thread(f"r{number}"), lock, number, 1000 + 10 * number, h.site("read"), Flag.SHARED)
    h.wait(h.thread("writer"), lock, 100, 1400)
    exact = h.run()
    monkeypatch.setattr(readers, "MAX_READER_SLICES", 100)
    run = h.run()
    assert totals(run, "waiter", "cause") == totals(exact, "waiter", "cause")
    assert (run.blame[0].summed, run.blame[0].estimated, run.blame[0].wait_ns) == (True, True, 1210)


def test_stacks_of_one_place_are_summed_into_the_frames_that_they_share(small_limit):
    small_limit()
    h = History()
    lock, boss = h.lock("m"), h.thread("boss")
    for turn in range(3):
        h.hold(boss, lock, 100 * turn, 100 * turn + 100, h.site(f"wait threading.py:{turn}", "main app.py:1"))
    for number in range(30):
        h.wait(h.thread(str(number)), lock, 1, 300)
    run = h.run()
    stacks = {
        (row.holder, row.summed, *(f.function for f in run.sites[row.site].frames)) for row in run.blame
    }
    assert (len(run.blame), stacks) == (30, {(0, True, "main")})


@pytest.mark.parametrize(("threads", "summed"), [(20, False), (300, True)])
def test_every_view_says_whether_blame_is_summed(threads, summed):
    report, out = from_run(queue(threads).run()), StringIO()
    write_json(report, out)
    data, frame = json.loads(out.getvalue()), tables.blame(report.run)
    assert data == json.loads(json.dumps(to_json(report)))
    assert data["blame_summed"] == frame["summed"].any() == ("are summed" in " ".join(render(report).split()))
    assert data["blame_summed"] == summed
    assert all((row["holder"] is None) == (row["cause"] != "held") for row in data["blame"])
    held = frame[frame["cause"] == "held"]
    assert held.groupby("holder")["wait_ns"].sum().sum() == held["wait_ns"].sum()


def flood(h, thread, make_order, count=300):
    for number in range(count):
        lock = h.lock()
        h.hold(thread, lock, 10 * number, 10 * number + 5, site=1)
        make_order(10 * number, lock)


@pytest.mark.parametrize("shape", ["under one lock", "hand over hand"])
def test_a_flood_of_locks_is_grouped_and_the_inversion_in_it_is_found(monkeypatch, shape):
    h = History()
    one, two, site = h.thread("one"), h.thread("two"), h.site("visit")
    outer, a, b = [h.lock("shared")], h.lock(), h.lock()

    def make_order(time, lock):
        h.order(time, one, outer[-1], lock, site, site, **PROVEN)
        outer.extend([lock] * (shape == "hand over hand"))

    h.order(1, one, a, b, h.site("take_a"), h.site("ask_b"), **PROVEN)
    flood(h, one, make_order)
    h.order(MS, two, b, a, h.site("take_b"), h.site("ask_a"), **PROVEN)
    [expected] = find_all(h.run())
    monkeypatch.setattr(order_selection, "MAX_ORDER_ROWS", 100)
    run = h.run()
    [found] = find_all(run)
    assert (found.id, found.severity, found.summary) == (expected.id, "error", expected.summary)
    assert (run.complete, sum(lock.acquisitions for lock in run.locks)) == (True, 300)
    assert len(run.locks) < 20


def test_locks_that_each_have_a_lost_stack_of_their_own_are_grouped(monkeypatch):
    monkeypatch.setattr("gilscope.analysis.timeline.numbering.MAX_LOST_SITES", 10)
    h = History()
    thread = h.thread("one")
    for number in range(300):
        h.hold(thread, h.lock(), 10 * number, 10 * number + 5, site=1000 + number)
    locks = h.run().locks
    assert (len(locks), sum(lock.acquisitions for lock in locks)) == (11, 300)


def test_of_a_flood_of_like_cycles_only_examples_are_kept(monkeypatch):
    monkeypatch.setattr(order_selection, "MAX_ORDER_ROWS", 100)
    h = History()
    one, two, site = h.thread("one"), h.thread("two"), h.site("visit")

    def make_order(time, lock):
        h.order(time, one, GIL, lock, 0, site, **PROVEN)
        h.order(time + 1, two, lock, GIL, site, site, **PROVEN)

    flood(h, one, make_order)
    run = h.run()
    assert (len(run.orders) < 100, run.complete, run.orders_left_out) == (True, True, 0)
    assert [finding.severity for finding in find_all(run)] == ["error"]


def test_more_rows_on_cycles_than_the_analysis_takes_are_a_limit_and_no_damage(monkeypatch):
    monkeypatch.setattr(order_selection, "MAX_ORDER_ROWS", 10)
    monkeypatch.setattr(order_selection, "MAX_CYCLE_ROWS", 100)
    h = History()
    one, site, locks = h.thread("one"), h.site("visit"), [h.lock() for _ in range(300)]
    for number, lock in enumerate(locks):
        h.order(number, one, locks[number - 1], lock, site, site, **PROVEN)
    run = h.run()
    [finding] = find_all(run)
    assert (run.complete, run.warnings, run.orders_left_out) == (True, [], 200)
    assert "limit" in finding.unrated


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1 << 30), st.integers(0, 30))
def test_the_edges_on_cycles_are_those_that_lead_back(seed, count):
    pairs = np.array(random.Random(seed).choices(range(14), k=2 * count), np.uint64).reshape(-1, 2)
    reach = np.zeros((14, 14), bool)
    reach[pairs[:, 0], pairs[:, 1]] = True
    for _ in range(4):
        reach |= reach @ reach
    cyclic = np.flatnonzero(reach[pairs[:, 1], pairs[:, 0]] & (pairs[:, 0] != pairs[:, 1]))
    assert set(cyclic) == set(np.flatnonzero(cycle_components(pairs[:, 0], pairs[:, 1]) != NO_CYCLE))
