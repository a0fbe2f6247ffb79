"""Holds, waits and the figures summed from them, on made-up events."""

from dataclasses import replace

import numpy as np
import pytest
from gilscope.analysis.model import INTERVAL, Cause, Held, State
from gilscope.analysis.run import Live, analyze
from gilscope.analysis.timeline import locks, stream
from gilscope.tracefile.events import Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.records import (
    Coverage,
    End,
    Frame,
    Gap,
    GilState,
    Hold,
    Owner,
    Snapshot,
    ThreadState,
    Wait,
)
from history import GIL, MS, US, History, Lock, S


@pytest.fixture(autouse=True, params=[1, stream.BATCH_EVENTS], ids=["event by event", "in one batch"])
def batch(request, monkeypatch):
    monkeypatch.setattr(stream, "BATCH_EVENTS", request.param)


def spans(run, state, **stretch):
    rows = np.concatenate([np.empty(0, INTERVAL), *run.intervals(**stretch)])
    rows = rows[rows["state"] == state]
    return sorted((run.threads[row["thread"]].name, int(row["start"]), int(row["end"])) for row in rows)


def two(level=Level.LOCKS, **process):
    h = History(level, **process)
    return h, h.thread("a"), h.thread("b")


def test_gil_holds_and_waits_are_summed_by_thread():
    h, a, b = two()
    h.hold(a, GIL, 0, 10 * MS)
    h.event(Type.ENSURE, 1 * MS, b)
    h.wait(b, GIL, 2 * MS, holder=a)
    h.hold(b, GIL, 11 * MS, 15 * MS)
    run = h.run(20 * MS)
    figures = [(t.gil_acquisitions, t.gil_hold_ns, t.gil_wait_ns, t.gilstate_ensures) for t in run.threads]
    assert figures == [(1, 10 * MS, 0, 0), (1, 4 * MS, 9 * MS, 1)]
    (gil,) = run.locks
    assert (gil.name, gil.acquisitions, gil.contended, gil.wait_p50_ns) == ("GIL", 2, 1, 9 * MS)
    assert (run.processes[0].gil_utilization, run.processes[0].gil_contention) == (0.7, 0.45)
    assert spans(run, State.WAIT_GIL) == [("b", 2 * MS, 11 * MS)]
    assert spans(run, State.HOLD_GIL, start=12 * MS, end=13 * MS) == [("b", 11 * MS, 15 * MS)]


def test_polls_for_the_gil_are_one_wait_and_holds_are_not_measured_at_level_waits():
    h, a, b = two(Level.WAITS)
    h.wait(b, GIL, 0, 5 * MS, holder=a, timed_out=True)
    h.wait(b, GIL, 5 * MS + 10, 7 * MS, holder=a)
    h.wait(b, GIL, 7 * MS + 10, 8 * MS, holder=a)
    run = h.run(20 * MS)
    assert spans(run, State.WAIT_GIL) == [("b", 0, 7 * MS), ("b", 7 * MS + 10, 8 * MS)]
    assert (run.locks[0].contended, run.locks[0].acquisitions) == (2, None)
    assert (run.threads[0].gil_hold_ns, run.processes[0].gil_utilization) == (None, None)


def test_a_mutex_is_held_from_the_latest_of_entry_waking_and_the_last_release():
    h, a, b = two()
    c, m = h.thread("c"), h.lock("m")
    h.hold(a, m, 0, 100, flags=Flag.PENDING)
    h.hold(b, m, 10, 300, flags=Flag.PENDING)
    h.wait(b, m, 20, 105)
    h.wait(b, m, 110, 210)
    h.hold(c, m, 90, 200, flags=Flag.PENDING)
    run = h.run()
    assert spans(run, State.HOLD_LOCK) == [("a", 0, 100), ("b", 210, 300), ("c", 100, 200)]
    assert (run.locks[0].contended, run.locks[0].wait_ns, run.locks[0].several_threads) == (1, 190, True)


def test_a_python_lock_is_held_while_its_new_holder_waits_for_the_gil():
    h, a, b = two()
    lock = h.lock(kind=Kind.PY_LOCK)
    h.hold(a, lock, 0, 100)
    h.wait(b, lock, 10, 110)
    h.wait(b, GIL, 120)
    h.hold(b, GIL, 500, 700)
    h.hold(b, lock, 510, 600)
    assert spans(h.run(), State.HOLD_LOCK) == [("a", 0, 100), ("b", 110, 600)]


def test_waits_on_a_lock_that_turns_out_to_be_a_signal_are_idle():
    h, a, b = two()
    lock = h.lock(kind=Kind.PY_LOCK)
    h.hold(a, lock, 0)
    h.wait(b, lock, 10, 60, timed_out=True)
    h.event(Type.RELEASE, 100, b, lock, flags=Flag.SIGNAL)
    h.wait(a, h.lock(kind=Kind.FUTEX), 110, 130, site=h.site("pthread_cond_wait", primitive=Kind.IDLE))
    run = h.run()
    assert spans(run, State.IDLE) == [("a", 110, 130), ("b", 10, 60)]
    assert [(t.idle_ns, t.lock_wait_ns) for t in run.threads] == [(20, 0), (50, 0)]
    assert not (run.blame or run.open_holds or spans(run, State.HOLD_LOCK))
    assert {(lock.signal, lock.contended) for lock in run.locks} == {(True, 0)}


def test_holds_are_cut_at_windows_and_a_lone_release_is_held_since_its_window_began():
    h, a, _ = two()
    for level, start, end in (Level.WAITS, 0, 1000), (Level.LOCKS, 100, 200), (Level.LOCKS, 500, 700):
        h.add(Coverage(1, level, start, end))
    h.hold(a, h.lock("m"), 150, 600)
    h.hold(a, h.lock("n"), 650)
    run = h.run(1000)
    assert spans(run, State.HOLD_LOCK) == [("a", 150, 200), ("a", 500, 600), ("a", 650, 700)]
    assert run.processes[0].covered_share(Level.GIL) == 0.3
    assert not run.open_holds


def test_nothing_is_inferred_across_lost_events():
    h, a, b = two()
    m = h.lock("m")
    h.hold(a, m, 0)
    h.wait(b, m, 10)
    h.add(Gap(None, "ring full", 100, 200, lost=7))
    h.event(Type.FORK, 300, b)
    run = h.run(1000)
    assert (spans(run, State.HOLD_LOCK), spans(run, State.WAIT_LOCK)) == ([("a", 0, 100)], [("b", 10, 100)])
    assert not (run.open_holds or run.open_waits or run.rare_events[0].others)
    assert (run.lost_events, run.processes[0].covered_ns[Level.WAITS]) == (7, 900)


def test_a_thread_that_exits_lets_go_of_the_gil_but_not_of_its_mutex():
    h, a, b = two()
    m, site = h.lock("m"), h.site("take")
    h.hold(a, GIL, 0)
    h.hold(a, m, 10, site=site, flags=Flag.PENDING)
    h.event(Type.THREAD_EXIT, 50, a)
    h.hold(b, m, 60, flags=Flag.PENDING)
    h.wait(b, m, 70, holder=a)
    run = h.run(100)
    assert spans(run, State.HOLD_GIL) == [("a", 0, 50)]
    assert run.open_holds == [Held(0, next(lock.id for lock in run.locks if lock.key == m.key), 1, 10)]
    assert [(wait.thread, wait.holder, wait.since) for wait in run.open_waits] == [(1, 0, 70)]
    assert (run.threads[0].end, run.threads[0].exited) == (50, True)


def test_a_thread_that_asks_for_its_own_mutex_still_holds_it():
    h, a, _ = two()
    m = h.lock("m")
    h.hold(a, m, 10, flags=Flag.PENDING)
    h.hold(a, m, 20, flags=Flag.PENDING)
    h.wait(a, m, 30, holder=a)
    run = h.run(100)
    assert [held.since for held in run.open_holds] == [10]
    assert [(wait.holder, wait.idle) for wait in run.open_waits] == [(0, False)]


def test_rare_events_know_what_was_held_and_repeats_are_counted():
    h, a, b = two()
    children = [h.process(parent=1), h.process(parent=1)]
    mine, theirs, site = h.lock("mine"), h.lock("theirs"), h.site("throw")
    h.hold(a, mine, 0, 100)
    h.hold(b, theirs, 5, 100, site=site)
    for time, child in zip((10, 20), children, strict=True):
        h.event(Type.FORK, time, a, arg=child)
        h.event(Type.THROW, time + 1, b, site=site)
    run = h.run()
    fork, throw = run.rare_events
    assert [run.locks[held.lock].name for held in fork.held + fork.others] == ["mine", "theirs"]
    assert (fork.children, fork.others[0].site) == ([1, 2], 1)
    assert (throw.count, throw.time, throw.last, throw.held) == (2, 11, 21, fork.others)


def test_a_dump_needs_no_events():
    h, a, b = two(None)
    m = h.lock()
    holder = ThreadState(a, "waiting", 0, "futex", Wait(GIL.key, Kind.GIL, h.tid(b)), (Hold(*m),))
    waiter = ThreadState(b, "waiting", h.site("sqlite3_step"), "futex", Wait(*m, h.tid(a)), (Hold(*GIL),))
    h.add(Snapshot(1, 5, (holder, waiter), (GilState(GIL.key, h.tid(b), 3),)))
    run = h.run()
    (snapshot,) = run.snapshots
    waits = [(run.locks[state.waits_for.lock].name, state.waits_for.holder) for state in snapshot.threads]
    assert waits == [("GIL", 1), ("mutex in sqlite3_step", 0)]
    assert snapshot.threads[0].holds[0].lock == snapshot.threads[1].waits_for.lock
    assert (run.threads[0].gil_wait_ns, list(run.intervals())) == (None, [])


@pytest.mark.parametrize(
    ("next_event", "end"),
    [(None, 1000), (Type.WOKEN, 700), (Type.ACQUIRE, 500)],
    ids=["never", "seen", "unseen"],
)
def test_a_wait_from_before_the_trace_lasts_as_long_as_is_known(next_event, end):
    h, a, b = two()
    m = h.lock("m")
    for time in 100, 500:
        h.add(Snapshot(1, time, (ThreadState(b, "waiting", waits_for=Wait(*m, h.tid(a))),)))
    if next_event:
        h.event(next_event, 700, b, GIL if next_event == Type.ACQUIRE else m)
    run = h.run(1000)
    assert spans(run, State.WAIT_LOCK) == [("b", 0, end)]
    assert [(row.holder, row.wait_ns) for row in run.blame] == [(0, end)]


def test_a_bare_address_in_a_snapshot_means_the_lock_that_lived_there_then():
    h, a, b = two()
    old, new = Lock(1 << 48 | 0x5000, Kind.MUTEX), Lock(2 << 48 | 0x5000, Kind.MUTEX)
    h.hold(a, old, 0, 100)
    h.wait(b, old, 10, 110)
    h.add(Snapshot(1, 50, (ThreadState(b, "waiting", waits_for=Wait(0x5000, Kind.MUTEX)),)))
    h.hold(a, new, 200, 300)
    run = h.run()
    assert run.locks[run.snapshots[0].threads[0].waits_for.lock].key == old.key


def test_locks_are_named_by_symbol_variable_or_the_site_that_contended():
    h, a, b = two()
    h.hold(a, h.lock("cache_mutex"), 0, 1, site=h.site("f"))
    h.hold(a, h.lock(kind=Kind.PY_RLOCK), 2, 3, site=h.site("f log.py:1", variable="logging._lock"))
    h.hold(
        a, h.lock(kind=Kind.PY_LOCK), 4, 5, site=h.site("__enter__ threading.py:9", "get lib/queue.py:171")
    )
    reused = h.lock()
    h.hold(a, reused, 6, 9, site=h.site("first_use"))
    h.wait(b, reused, 7, 10, site=h.site("sqlite3_step"))
    h.hold(a, GIL, 11, 12)
    h.hold(b, Lock(0x2000, Kind.GIL), 13, 14)
    run = h.run()
    names = ["cache_mutex", "logging._lock", "Lock at queue.py:171", "mutex in sqlite3_step", "GIL", "GIL 2"]
    assert [lock.name for lock in run.locks] == names
    assert run.locks[3].contended_sites == {(5, 4)}


def test_a_lock_of_the_interpreters_own_is_named_after_its_user_not_after_the_lock_call():
    h, a, _ = two()
    inner = [Frame(name, owner=Owner.INTERPRETER) for name in ("PyThread_acquire_lock", "import_module")]
    h.hold(
        a, h.lock(kind=Kind.PY_THREAD), 0, 1, site=h.site(Frame("sem_trywait", owner=Owner.SYSTEM), *inner)
    )
    assert h.run().locks[0].name == "PyThread lock in import_module"


def test_short_lived_locks_are_grouped_without_losing_a_nanosecond(monkeypatch):
    monkeypatch.setattr(locks, "MAX_NEW_LOCKS", 8)
    monkeypatch.setattr(locks, "MOST_WAITED_LOCKS", 1)
    h, a, b = two()
    site = h.site("Future::wait")
    made = [h.lock() for _ in range(19)]
    for index, lock in enumerate(made):
        h.hold(a, lock, 100 * index, 100 * index + 30, site=site)
        h.wait(b, lock, 100 * index + 10, 100 * index + (90 if index == 7 else 40), site=site)
        h.hold(b, lock, 100 * index + 91, 100 * index + 92, site=site)
    h.order(0, a, GIL, made[3])
    run = h.run()
    mutexes = [lock for lock in run.locks if lock.kind == Kind.MUTEX]
    assert sorted((lock.key, lock.group_size) for lock in mutexes) == [
        (0, 17),
        (made[3].key, 0),
        (made[7].key, 0),
    ]
    assert sum(lock.acquisitions for lock in mutexes) == 2 * sum(lock.contended for lock in mutexes) == 38
    assert sum(lock.wait_ns for lock in mutexes) == sum(row.wait_ns for row in run.blame) == 19 * 30 + 50
    assert run.locks[run.orders["lock"][0]].key == made[3].key
    assert {int(lock) for rows in run.intervals() for lock in rows["lock"]} == {lock.id for lock in mutexes}


def test_percentiles_are_within_the_stated_error():
    h, _, b = two(Level.WAITS)
    m = h.lock("m")
    for index in range(1, 41):
        h.wait(b, m, index * MS, index * MS + index * US)
    (lock,) = h.run().locks
    assert (lock.wait_p50_ns, lock.wait_p99_ns) == pytest.approx((20 * US, 40 * US), rel=0.011)
    assert lock.wait_max_ns == 40 * US


def test_traces_are_lined_up_by_wall_clock():
    recordings = []
    for rank in 0, 1:
        h = History(host=f"node{rank}", wall_start=S + 500 * rank, rank=rank)
        a, b = h.thread(f"a{rank}"), h.thread(f"b{rank}")
        h.hold(a, h.lock(), 0, 100, site=h.site(f"f{rank}"))
        h.wait(b, GIL, 0, 50, holder=a)
        recordings.append(h.recording())
    run = analyze(recordings)
    assert [process.label for process in run.processes] == [
        "rank 0 (pid 100 on node0)",
        "rank 1 (pid 100 on node1)",
    ]
    assert spans(run, State.HOLD_LOCK) == [("a0", 0, 100), ("a1", 500, 600)]
    assert [(row.waiter, row.holder, run.locks[row.lock].process) for row in run.blame] == [
        (1, 0, 0),
        (3, 2, 1),
    ]
    assert ([lock.name for lock in run.locks][2], run.duration_ns) == ("mutex in f1", 600)


def test_a_flight_recorders_figures_start_where_its_events_do():
    h, a, _ = two()
    h.hold(a, GIL, 100, 900)
    recording = h.recording(1000)
    recording.add(End(1000, "deadlock", kept_from=600))
    run = analyze([recording])
    assert (run.start, run.threads[0].gil_hold_ns, run.processes[0].gil_utilization) == (600, 300, 0.75)
    assert spans(run, State.HOLD_GIL) == [("a", 600, 900)]


def test_events_of_an_unknown_thread_make_the_run_incomplete():
    h, _, _ = two()
    h.hold(99, GIL, 0, 10)
    run = h.run()
    assert not run.complete
    assert "2 events" in run.warnings[0]


def test_live_readings_show_a_hold_that_goes_on_and_keep_no_events():
    h, a, b = two()
    h.hold(a, GIL, 0)
    h.wait(b, GIL, 400 * MS, holder=a)
    recording, live = h.recording(), Live(h.header)
    for record in *recording.processes.values(), *recording.threads.values():
        live.add(record)
    live.add_events(*recording.events())
    readings = []
    for end in S, 2 * S:
        for window in recording.coverage.values():
            live.add(replace(window, end=end + Live.LAG_NS))
        run = live.read()
        readings.append(
            (run.start, run.threads[0].gil_hold_ns, [(row.cause, row.wait_ns) for row in run.blame])
        )
    assert readings == [(0, S, [(Cause.HELD, 600 * MS)]), (S, S, [(Cause.HELD, S)])]
    assert run.long_holds[0].ongoing
    assert not list(live.events())
