"""Deadlocks, forks, teardown and crashes, and which of them explains which."""

import pytest
from gilscope.analysis.findings import find_all
from gilscope.tracefile.events import Flag, Teardown, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.records import Frame, GilState, Hold, Snapshot, Thread, ThreadState, Wait

from tests.analysis.history import GIL, MS, History, S

CLEANUP = Frame("ext::matmul(int)", library="libext.so", cleanup=True)


def found(h, end=None):
    return [(finding.kind, finding.severity) for finding in find_all(h.run(end))]


def waiting(h, thread, lock, holder, site=0, holds=(), switches=0, **fields):
    wait = Wait(lock.key, lock.kind, holder and h.tid(holder), **fields)
    return ThreadState(thread, "waiting", site, "futex", wait, holds, switches=switches)


def twice(h, *states, process=1, gil=None, **fields):
    gils = (GilState(GIL.key, h.tid(gil), 7),) if gil else ()
    for time in (1 * S, 2 * S):
        h.add(Snapshot(process, time, states, gils, **fields))


def gil_deadlock(level=None):
    h = History(level)
    main, worker, bystander = h.thread("MainThread"), h.thread("worker"), h.thread("bystander")
    mutex, taken, asked = h.lock("cache_mutex"), h.site("clear_cache"), h.site("lookup")
    twice(
        h,
        waiting(
            h, main, GIL, worker, h.site("dealloc", "clear_cache"), (Hold(mutex.key, mutex.kind, taken),)
        ),
        waiting(h, worker, mutex, main, asked),
        waiting(h, bystander, GIL, worker),
        gil=worker,
    )
    return h, main, worker, mutex


def test_a_cycle_seen_twice_is_one_deadlock_and_no_hog():
    [finding] = find_all(gil_deadlock()[0].run())
    assert finding.summary == (
        "worker holds the GIL and waits for cache_mutex, while MainThread holds "
        "cache_mutex and waits for the GIL."
    )
    assert [e.stack[0].function for e in finding.evidence] == ["lookup", "clear_cache", "dealloc"]
    proof, victims = finding.notes
    assert proof.startswith("This is proven")
    assert victims == "It also blocks 1 more thread: bystander."


def test_a_deadlock_that_a_kill_ended_absorbs_the_long_hold_of_the_gil():
    h, main, worker, _ = gil_deadlock(level=3)
    h.hold(worker, GIL, 0, 3 * S)
    h.wait(main, GIL, MS, 3 * S, holder=worker)
    assert found(h, 4 * S) == [("deadlock", "error")]


def test_a_deadlock_absorbs_the_inversion_of_its_locks():
    h, main, worker, mutex = gil_deadlock(level=3)
    h.order(1, worker, GIL, mutex)
    h.order(2, main, mutex, GIL)
    assert found(h) == [("deadlock", "error")]


@pytest.mark.parametrize(
    ("times", "woke", "timed"), [((1,), 0, False), ((1, 2), 1, False), ((1, 2), 0, True)]
)
def test_a_cycle_seen_once_or_with_progress_or_with_a_timeout_is_no_deadlock(times, woke, timed):
    h = History(None)
    one, two, a, b = h.thread("one"), h.thread("two"), h.lock("a"), h.lock("b")
    for time in times:
        states = waiting(h, one, a, two, switches=time * woke, timed=timed), waiting(h, two, b, one)
        h.add(Snapshot(1, time * S, states))
    assert found(h) == []


@pytest.mark.parametrize(
    ("holder", "words"),
    [(1, "which it holds itself"), (99, "thread 1099, has ended"), (None, "no other thread")],
)
def test_a_wait_for_oneself_or_for_nobody_is_a_deadlock(holder, words):
    h = History(None)
    twice(h, waiting(h, h.thread("main"), h.lock(kind=Kind.PY_LOCK), holder, h.site("f app.py:1")))
    [finding] = find_all(h.run())
    assert finding.kind == "deadlock"
    assert words in finding.summary


def test_a_recorded_wait_for_ones_own_plain_lock_is_a_deadlock():
    h = History()
    main, lock = h.thread("main"), h.lock(kind=Kind.PY_LOCK)
    h.hold(main, lock, 1 * MS)
    h.wait(main, lock, 2 * MS, holder=main)
    twice(h, waiting(h, main, lock, main))
    assert found(h) == [("deadlock", "error")]


def test_an_inferred_holder_is_said_to_be_inferred():
    h = History(None)
    one, two = h.thread("one"), h.thread("two")
    twice(h, waiting(h, one, h.lock("g", Kind.GUARD), two, inferred=True), waiting(h, two, GIL, one), gil=one)
    assert "Who holds g is inferred" in find_all(h.run())[0].notes[0]


@pytest.mark.parametrize(("waiter", "expected"), [(True, [("gil-hog", "warning")]), (False, [])])
def test_a_dump_shows_a_hog_only_if_someone_waits(waiter, expected):
    h = History(None)
    hog, other = h.thread("hog"), h.thread("other")
    rest = waiting(h, other, GIL, hog) if waiter else ThreadState(other, "idle")
    twice(h, ThreadState(hog, "running", h.site("spin")), rest, gil=hog)
    assert found(h) == expected


def forked(flags=0, **child):
    h = History()
    main, chatter, lock = h.thread("main"), h.thread("chatter"), h.lock(kind=Kind.PY_THREAD)
    process = h.process(parent=1, start=2 * MS, **child)
    h.hold(chatter, lock, 1 * MS, 5 * MS, h.site("chat app.py:3"))
    h.event(Type.FORK, 2 * MS, main, site=h.site("spawn app.py:9"), arg=process, flags=flags)
    return h, h.thread("child", process), lock


def test_a_fork_with_a_lock_held_is_a_warning_unless_it_is_harmless():
    assert found(forked()[0]) == [("fork-with-lock-held", "warning")]
    assert found(forked(execed=True, end=3 * MS)[0]) == [("fork-with-lock-held", "info")]
    assert found(forked(Flag.VFORK)[0]) == []
    h, child, lock = forked()
    h.event(Type.REINIT, 3 * MS, child, lock)
    assert found(h) == [("fork-with-lock-held", "info")]


def test_the_hang_of_a_forked_child_is_the_fork_finding():
    h, child, lock = forked()
    h.wait(child, lock, 3 * MS, site=h.site("write app.py:11"))
    twice(h, waiting(h, child, lock, None), process=2)
    [finding] = find_all(h.run())
    assert (finding.kind, finding.severity) == ("fork-with-lock-held", "error")
    assert [e.thread for e in finding.evidence] == ["chatter", "main", "child"]


def test_a_child_that_waits_for_nobody_is_a_fork_finding_though_no_hold_was_seen():
    h = History(None)
    process = h.process(parent=1)
    twice(h, waiting(h, h.thread("child", process), h.lock(kind=Kind.PY_THREAD), None), process=process)
    assert found(h) == [("fork-with-lock-held", "error")]


def test_a_dump_points_at_the_parents_thread_that_is_in_the_function_where_the_child_waits():
    h = History(None)
    process = h.process(parent=1)
    child, chatter = h.thread("child", process), h.thread("chatter")
    stuck = waiting(h, child, h.lock(kind=Kind.PY_THREAD), None, h.site("buffered_write", "f app.py:1"))
    twice(h, stuck, process=process)
    twice(h, ThreadState(chatter, "syscall", h.site("write", "buffered_write", "chat app.py:2")))
    assert [e.thread for e in find_all(h.run())[0].evidence] == ["chatter", "child"]


@pytest.mark.parametrize(("status", "expected"), [(0, []), (1, [("deadlock", "error")])])
def test_a_wait_for_ones_own_lock_that_another_thread_ended_was_no_deadlock(status, expected):
    h = History(exit=status, end=4 * S)
    main, other, lock = h.thread("main"), h.thread("other"), h.lock(kind=Kind.PY_LOCK)
    twice(h, waiting(h, main, lock, main), ThreadState(other, "syscall"))
    h.event(Type.RELEASE, 3 * S, other, lock, flags=Flag.SIGNAL)
    assert found(h, 4 * S) == expected


def late_thread(*frames, flags=0, fate=Teardown.ENDED, **process):
    h = History(**process)
    main, late = h.thread("main"), h.thread("late")
    h.event(Type.FINALIZE, 2 * MS, main)
    h.event(Type.TEARDOWN, 3 * MS, late, site=h.site(*frames, "loop app.py:4"), arg=fate, flags=flags)
    return h, main, late


def test_a_thread_ended_at_exit_is_an_error_only_where_that_can_do_harm():
    assert found(late_thread("sock_recv")[0]) == [("teardown-gil-use", "info")]
    assert found(late_thread(CLEANUP)[0]) == [("teardown-gil-use", "error")]
    assert found(late_thread(CLEANUP, fate=Teardown.PARKED)[0]) == [("teardown-gil-use", "warning")]
    assert found(late_thread("callback", flags=Flag.NO_THREAD_STATE)[0]) == [("teardown-gil-use", "error")]


def test_an_exit_that_waits_for_an_ended_threads_lock_is_the_teardown_finding():
    h, main, late = late_thread("sock_recv")
    lock = h.lock("log_mutex")
    h.hold(late, lock, 1 * MS)
    h.event(Type.THREAD_EXIT, 4 * MS, late)
    h.wait(main, lock, 5 * MS, holder=late)
    twice(h, waiting(h, main, lock, late), finalizing=True)
    [finding] = find_all(h.run())
    assert (finding.kind, finding.severity, finding.locks) == (
        "teardown-gil-use",
        "error",
        ("GIL", "log_mutex"),
    )


def test_teardown_absorbs_the_crash_that_it_explains():
    h, _, late = late_thread("sock_recv", exit=-6, end=5 * MS)
    h.event(Type.SIGNAL, 4 * MS, late, site=h.site("abort"), arg=6, flags=Flag.FATAL)
    [finding] = find_all(h.run())
    assert (finding.kind, finding.severity) == ("teardown-gil-use", "error")
    assert "died of SIGABRT" in finding.summary


def test_a_crash_shows_the_first_delivery_and_the_locks_held():
    h = History(exit=-11, end=5 * MS)
    main = h.thread("main")
    h.hold(main, h.lock("table"), 1 * MS, site=h.site("insert"))
    h.event(Type.SIGNAL, 2 * MS, main, site=h.site("rehash"), arg=11)
    h.event(Type.SIGNAL, 3 * MS, main, site=h.site("faulthandler_fatal_error"), arg=11, flags=Flag.FATAL)
    [finding] = find_all(h.run())
    assert (finding.kind, finding.locks, finding.evidence[-1].stack[0].function) == (
        "crash",
        ("table",),
        "rehash",
    )


@pytest.mark.parametrize(
    ("status", "expected"), [(-11, [("crash", "error")]), (-9, []), (-15, []), (11, []), (0, [])]
)
def test_an_exit_status_alone_is_a_crash_only_for_a_signal_that_dumps_core(status, expected):
    h = History(exit=status, end=MS)
    h.thread("main")
    assert found(h, MS) == expected


@pytest.mark.parametrize("level", [None, Level.LOCKS])
def test_snapshots_alone_match_a_wait_on_an_address_to_the_hold_of_its_tagged_lock(level):
    h = History(level)
    one, two = h.thread("one"), h.thread("two")
    a, b = h.lock(kind=Kind.PY_LOCK), h.lock(kind=Kind.PY_LOCK)
    hold_a, hold_b = (Hold(lock.key | 7 << 48, lock.kind, h.site("take")) for lock in (a, b))
    twice(h, waiting(h, one, b, two, holds=(hold_a,)), waiting(h, two, a, one, holds=(hold_b,)))
    [finding] = find_all(h.run())
    assert finding.kind == "deadlock"
    assert sum(side.role.startswith("took") for side in finding.evidence) == 2


def test_two_locks_of_one_name_are_numbered():
    h = History(None)
    one, two = h.thread("one"), h.thread("two")
    a, b = h.lock(kind=Kind.PY_LOCK), h.lock(kind=Kind.PY_LOCK)
    site = h.site("transfer", variable="Account.lock")
    twice(h, waiting(h, one, b, two, site), waiting(h, two, a, one, site))
    [finding] = find_all(h.run())
    assert finding.summary == (
        "one holds Account.lock #1 and waits for Account.lock #2, "
        "while two holds Account.lock #2 and waits for Account.lock #1."
    )
    assert finding.locks == ("Account.lock", "Account.lock")


@pytest.mark.parametrize(
    ("state", "woke", "severity"),
    [("syscall", 0, "error"), ("syscall", 1, "warning"), ("running", 0, "warning")],
)
def test_an_exit_that_sleeps_on_after_a_thread_was_parked_is_hung(state, woke, severity):
    h, main, _ = late_thread(CLEANUP, fate=Teardown.PARKED)
    h.add(Thread(main, 1, h.processes[0].pid, h.processes[0].pid, "main", "main", True))
    for time, switches in ((1 * S, 0), (2 * S, woke)):
        h.add(Snapshot(1, time, (ThreadState(main, state, switches=switches),), finalizing=True))
    [finding] = find_all(h.run())
    assert finding.severity == severity
    assert finding.summary.endswith("and the exit hangs.") == (severity == "error")
