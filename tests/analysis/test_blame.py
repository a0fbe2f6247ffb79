"""Who is blamed for a wait, and at which stack; and the figures on long holds, blocking and convoys."""

from collections import Counter
from itertools import pairwise

import pytest
from gilscope.analysis.metrics import blame, overlap
from gilscope.analysis.model import Basis, Cause
from gilscope.analysis.timeline import stream
from gilscope.tracefile.events import Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.records import Coverage, Frame, Owner
from history import GIL, MS, US, History
from hypothesis import given, settings
from hypothesis import strategies as st

THREADS = 4
STEPS = st.lists(st.tuples(st.integers(0, THREADS - 1), st.integers(0, 2), st.integers(1, 9)), max_size=60)


@pytest.fixture(params=[1, stream.BATCH_EVENTS], ids=["event by event", "in one batch"])
def batches(request, monkeypatch):
    monkeypatch.setattr(stream, "BATCH_EVENTS", request.param)


def rows(run):
    return {
        (
            run.threads[row.holder].name if row.cause is Cause.HELD else row.cause.value,
            run.sites[row.site].frames[0].function if row.site else None,
            row.basis,
        ): row.wait_ns
        for row in run.blame
    }


def play(steps, kinds):
    """Threads move in turn, by each lock's rules. Returns the events, and the truth behind them."""
    h = History()
    threads = [h.thread(str(index)) for index in range(THREADS)]
    locks = [GIL if kind == Kind.GIL else h.lock(f"lock{index}", kind) for index, kind in enumerate(kinds)]
    holders, waiting = {lock: {} for lock in locks}, {}
    holds, waits, time = [], [], 0
    for index, choice, pause in steps:
        time += 12 * pause  # so that any number of readers divides it
        thread = threads[index]
        lock = waiting[thread][0] if thread in waiting else locks[choice % len(locks)]
        shared = lock.kind == Kind.RWLOCK and index > 0
        flags = Flag.SHARED * shared | Flag.PENDING * (lock.kind in (Kind.MUTEX, Kind.RWLOCK))
        free = not holders[lock] or (shared and threads[0] not in holders[lock])
        if thread in holders[lock]:
            h.event(Type.RELEASE, time, thread, lock, flags=Flag.SHARED * shared)
            holds.append((lock, thread, holders[lock].pop(thread), time))
            continue
        if thread in waiting:
            h.event(Type.WOKEN, time, thread, lock, flags=Flag.TIMED_OUT * (lock == GIL and not free))
        elif flags & Flag.PENDING:
            h.hold(thread, lock, time, flags=flags)
        if not free:
            h.wait(thread, lock, time, holder=next(iter(holders[lock])) if pause % 2 else None)
            waiting.setdefault(thread, (lock, time))
            continue
        if thread in waiting:
            waits.append((lock, thread, waiting.pop(thread)[1], time))
        if not flags & Flag.PENDING:
            h.hold(thread, lock, time)
        holders[lock][thread] = time
    time += 12
    holds += [(lock, thread, start, time) for lock in locks for thread, start in holders[lock].items()]
    waits += [(lock, thread, start, time) for thread, (lock, start) in waiting.items()]
    return h, holds, waits, time


def brute_force(holds, waits):
    expected = Counter()
    for lock, waiter, start, end in waits:
        for now in range(start, end, 12):
            holders = [
                thread for held, thread, since, until in holds if held == lock and since <= now < until
            ]
            for holder in holders or [None]:
                expected[lock.key, waiter, holder] += 12 // max(1, len(holders))
    return expected


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    steps=STEPS,
    kinds=st.lists(
        st.sampled_from([Kind.GIL, Kind.MUTEX, Kind.PY_LOCK, Kind.RWLOCK]), min_size=1, unique=True
    ),
    cuts=st.sets(st.integers(0, 120), max_size=12),
    backlog=st.sampled_from([0, blame.MAX_UNSETTLED_ROWS]),
    crowded=st.sampled_from([0, overlap.MIN_SPANS_FOR_PASS]),
)
def test_blame_agrees_with_brute_force_wherever_batches_end(steps, kinds, cuts, backlog, crowded):
    h, holds, waits, end = play(steps, kinds)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gilscope.analysis.run.rebatched", iter)
        patch.setattr(blame, "MAX_UNSETTLED_ROWS", backlog)
        patch.setattr(overlap, "MIN_SPANS_FOR_PASS", crowded)
        run = h.run(end, cuts)
    found = Counter()
    for row in run.blame:
        assert row.cause is not Cause.UNKNOWN
        found[run.locks[row.lock].key, row.waiter + 1, None if row.holder is None else row.holder + 1] += (
            row.wait_ns
        )
    assert found == brute_force(holds, waits)
    for lock in run.locks:
        own = [until - since for waited, _, since, until in waits if waited.key == lock.key]
        assert (lock.contended, lock.wait_ns, lock.wait_max_ns) == (
            len(own),
            sum(own),
            max(own, default=None),
        )
        assert lock.hold_ns == sum(until - since for held, _, since, until in holds if held.key == lock.key)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    events=st.lists(
        st.tuples(
            st.sampled_from(
                [Type.ACQUIRE, Type.RELEASE, Type.WAIT, Type.WAIT, Type.WOKEN, Type.SAMPLE, Type.THREAD_EXIT]
            ),
            st.integers(0, 300),
            st.integers(1, 3),
            st.integers(0, 1),
            st.integers(0, 3),
            st.sampled_from([0, 0, Flag.PENDING, Flag.SHARED, Flag.TIMED_OUT]),
        ),
        min_size=10,
        max_size=40,
    ),
    borders=st.sets(st.integers(0, 300), max_size=6),
    size=st.sampled_from([8, 1000]),
)
def test_blame_adds_up_to_the_waits_even_if_the_events_make_no_sense(events, borders, size):
    h = History()
    for name in "abc":
        h.thread(name)
        h.site(name)
    locks = GIL, h.lock("m")
    for type, time, thread, lock, other, flags in events:
        h.event(type, time, thread, locks[lock], other, h.tid(other), flags)
    h.add(Coverage(1, Level.WAITS, 0, 300))
    for start, end in list(pairwise(sorted(borders)))[::2]:
        h.add(Coverage(1, Level.LOCKS, start, end))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "BATCH_EVENTS", size)
        run = h.run(300)
        drawn = Counter()
        for batch in run.intervals():
            for row in batch[(batch["state"] == 2) | (batch["state"] == 4)]:
                drawn[row["lock"], row["thread"]] += row["end"] - row["start"]
    blamed = Counter()
    for row in run.blame:
        blamed[row.lock, row.waiter] += row.wait_ns
    assert blamed == drawn


def test_a_long_queue_is_blamed_alike_pair_by_pair_and_a_waiter_at_a_time(monkeypatch):
    h = History()
    threads = [h.thread(str(number)) for number in range(12)]
    for turn in range(60):
        h.hold(threads[turn % 12], GIL, 100 * turn, 100 * turn + 20 + turn)
        h.wait(threads[turn % 12], GIL, 100 * turn + 110)
    by_pairs = set(h.run().blame)
    monkeypatch.setattr(overlap, "MIN_SPANS_FOR_PASS", 0)
    assert len(by_pairs) == 12 * 12
    assert set(h.run().blame) == by_pairs


def test_a_hold_is_split_among_its_samples_by_nearness(batches):
    h = History()
    a, b = h.thread("a"), h.thread("b")
    h.hold(a, GIL, 0, 1000)
    h.sample(100, a, h.site("parse app.py:1"), by=b)
    h.sample(500, a, h.site("render app.py:2"))
    h.wait(b, GIL, 50)
    h.hold(b, GIL, 1010, 1020)
    assert rows(h.run()) == {
        ("a", "parse", Basis.DURING): 250,
        ("a", "render", Basis.DURING): 700,
        ("hand-off", None, Basis.NONE): 10,
    }


def test_samples_of_one_long_native_call_are_one_row_and_one_long_hold(batches):
    h = History()
    a, b = h.thread("a"), h.thread("b")
    line = "check app.py:7"
    match, count = (Frame(name, owner=Owner.INTERPRETER) for name in ("sre_match", "sre_count"))
    h.hold(a, GIL, 0, 100 * MS)
    for time, site in enumerate(
        [h.site(line), h.site(match, line), h.site(match, line), h.site(count, match, line)]
    ):
        h.sample(time * 25 * MS, a, site)
    h.sample(60 * MS, a, 2)
    h.sample(80 * MS, a, 2)
    h.wait(b, GIL, 10 * MS)
    h.hold(b, GIL, 100 * MS, 101 * MS)
    run = h.run()
    assert rows(run) == {("a", "sre_match", Basis.DURING): 90 * MS}
    (hold,) = run.long_holds
    assert (hold.count, hold.longest_ns, hold.cost_ns, hold.waiters) == (1, 90 * MS, 90 * MS, {1})
    assert (hold.site, hold.ongoing) == (run.blame[0].site, False)


def test_a_mutex_holder_is_blamed_where_it_was_without_the_gil_else_where_it_took_the_lock(batches):
    h = History()
    a, b, m = h.thread("a"), h.thread("b"), h.lock("m")
    take = h.site("take")
    h.hold(a, GIL, 0, 20)
    h.hold(a, m, 10, 1000, site=take)
    h.hold(a, GIL, 990, 1100, site=h.site("read_file"))
    h.wait(b, m, 100, 1000)
    h.hold(b, m, 1000, 1010)
    h.hold(a, m, 2000, 2100, site=take)
    h.wait(b, m, 2050, 2100)
    assert rows(h.run()) == {("a", "read_file", Basis.DURING): 900, ("a", "take", Basis.TAKEN): 50}


def test_without_holds_the_named_holder_is_blamed_and_the_rest_is_unknown(batches):
    h = History(Level.WAITS)
    a, b = h.thread("a"), h.thread("b")
    site = h.site("crunch app.py:1")
    for poll in range(8):
        h.wait(b, GIL, poll * 5 * MS, (poll + 1) * 5 * MS, holder=a, timed_out=poll < 7)
        h.sample(poll * 5 * MS, a, site, by=b)
    h.wait(b, h.lock(kind=Kind.FUTEX), 50 * MS, 53 * MS)
    run = h.run()
    assert rows(run) == {("a", "crunch", Basis.DURING): 40 * MS, ("unknown", None, Basis.NONE): 3 * MS}
    assert [(hold.count, hold.longest_ns) for hold in run.long_holds] == [(1, 40 * MS)]


def test_sleeping_with_the_gil_costs_what_others_waited_meanwhile(batches):
    h = History()
    a, b, c, m = h.thread("a"), h.thread("b"), h.thread("c"), h.lock("m")
    h.hold(c, m, 0, 30 * MS, site=h.site("take"))
    h.hold(a, GIL, 0, 40 * MS)
    h.wait(a, m, 10 * MS, 30 * MS, flags=Flag.HOLDS_GIL)
    h.wait(b, GIL, 22 * MS)
    h.hold(b, GIL, 40 * MS, 50 * MS)
    h.wait(b, m, 41 * MS, 42 * MS, flags=Flag.HOLDS_GIL)
    (row,) = h.run().blocked_with_gil
    assert (row.thread, row.count, row.wait_ns, row.cost_ns) == (0, 1, 20 * MS, 8 * MS)
    assert (row.holder, row.holder_site) == (2, 1)


@pytest.mark.parametrize("level", [Level.WAITS, Level.GIL])
@pytest.mark.parametrize("work", [50 * US, 5 * MS], ids=["short calls", "forced drops"])
def test_a_convoy_is_a_long_wait_after_a_short_time_away(batches, level, work):
    h = History(level)
    a, b = h.thread("a"), h.thread("b")
    time = 0
    for _ in range(7):
        if level is Level.GIL:
            h.hold(a, GIL, time, time + work)
        time += work + 20 * US
        h.wait(a, GIL, time, time + 5 * MS, holder=b, timed_out=True)
        h.wait(a, GIL, time + 5 * MS, time + 5 * MS + 10, holder=b)
        time += 5 * MS + 10
    h.hold(a, GIL, time, time + 1)
    expected = [] if work == 5 * MS else [(0, 1, 7 if level is Level.GIL else 6)]
    assert [(row.waiter, row.holder, row.count) for row in h.run().convoys] == expected


@pytest.mark.parametrize(("ending", "ongoing"), [(Type.THREAD_EXIT, True), (Type.RELEASE, False)])
def test_a_long_hold_that_only_the_holders_death_ended_is_ongoing(ending, ongoing):
    h = History()
    a, b = h.thread("a"), h.thread("b")
    h.hold(a, GIL, 0)
    h.wait(b, GIL, MS)
    h.event(ending, 90 * MS, a, GIL)
    h.event(Type.THREAD_EXIT, 91 * MS, b)
    assert [hold.ongoing for hold in h.run().long_holds] == [ongoing]
