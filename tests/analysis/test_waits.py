"""Where threads waited and for whom, each thread's whole time, and the findings made from those."""

from dataclasses import replace

import numpy as np
import pytest
from gilscope.analysis.findings import find_all
from gilscope.analysis.metrics.instants import pick_instants
from gilscope.analysis.model import State
from gilscope.analysis.report import from_run
from gilscope.analysis.run import analyze
from gilscope.tracefile.events import IO_EVENTS, Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.records import Frame, Gap, Need, Snapshot, ThreadState
from gilscope.tracefile.resources import Purpose, Resource
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.analysis.history import GIL, MS, US, History, S

PARTS = "running_ns", "ready_ns", "gil_wait_ns", "lock_wait_ns", "other_wait_ns", "idle_ns", "unwatched_ns"
QUEUE, PIPE = Need(Resource.QUEUE_ITEM, "jobs, a queue.Queue"), Need(Resource.PIPE_DATA, "a pipe")
SLEEP, EPOLL = Need(Resource.TIME, "a sleep to end"), Need(Resource.OTHER, IO_EVENTS)
HANDLE = Frame("Handle._run", "/usr/lib/python3.11/asyncio/events.py", 80, python=True)


def history(level=Level.WAITS, **process):
    return History(level, scheduler=True, **process)


def waiting(h, place, need=PIPE, purpose=Purpose.WORKING):
    return h.site(place, need=need, purpose=purpose)


def enders(run, place):
    return {
        (run.threads[each.threads[0]].name, run.sites[each.site].frames[0].function): each.total_ns
        for each in place.ended_by
    }


def kinds(run):
    return [finding.kind for finding in find_all(run)]


STEPS = st.tuples(st.sampled_from(PARTS[:-1]), st.integers(1, 30_000), st.integers(0, 100))


@settings(deadline=None)
@given(
    st.lists(st.lists(STEPS, max_size=12), min_size=1, max_size=3),
    st.lists(st.integers(0, 80)),
    st.booleans(),
)
def test_each_threads_states_are_what_it_did_and_add_up_to_its_life(scripts, cuts, ends_asleep):
    h, expected, ends = history(), [], []
    sites = {
        "other_wait_ns": waiting(h, "work a.py:1"),
        "idle_ns": waiting(h, "loop a.py:2", purpose=Purpose.IDLE),
    }
    locks = {"gil_wait_ns": GIL, "lock_wait_ns": h.lock("mutex")}
    for number, script in enumerate(scripts):
        thread, time, times = h.thread(f"t{number}"), number * MS, dict.fromkeys(PARTS, 0)
        h.event(Type.THREAD_START, time, thread)
        for part, microseconds, late_percent in script:
            start, time = time + 2 * MS, time + 2 * MS + microseconds * US
            times[part] += time - start
            times["running_ns"] += 2 * MS
            if part != "running_ns":  # a thread that is woken may have to wait for a CPU too
                h.ready(
                    thread,
                    start if part == "ready_ns" else time - microseconds * late_percent // 100 * US,
                    time,
                )
            if part in locks:
                h.wait(thread, locks[part], start, time)
            elif part in sites:
                h.sleep(thread, start, time, sites[part])
        if ends_asleep:
            h.sleep(thread, time, site=sites["idle_ns"])
        else:
            h.event(Type.THREAD_EXIT, time, thread)
        expected.append(times)
        ends.append(time)
    run = h.run(max(ends) + MS, cuts)
    for thread, times, end in zip(run.threads, expected, ends, strict=True):
        times["idle_ns"] += (run.duration_ns - end) * ends_asleep
        assert {part: getattr(thread, part) for part in PARTS} == times
        assert sum(times.values()) == thread.end - thread.start
    assert sum(place.total_ns for place in run.waits) == sum(
        sum(t[part] for part in PARTS[2:]) for t in expected
    )


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 10**9), st.integers(0, 10**9)), max_size=30))
def test_instants_lie_in_their_spans_and_stand_for_all_of_them(spans):
    group, start, length = np.array(spans, np.int64).reshape(-1, 3).T
    picked = pick_instants(group, start, start + length)
    assert ((start[picked.row] <= picked.time) & (picked.time < (start + length)[picked.row])).all()
    assert np.bincount(group[picked.row], picked.value, 4).tolist() == np.bincount(group, length, 4).tolist()


def relay(*, polls):
    """main waits for a feeder, which waits for a worker of another process, which computes."""
    h = history()
    main, feeder, worker = h.thread("main"), h.thread("feeder"), h.thread("worker", h.process())
    train, feed = waiting(h, "train a.py:1"), waiting(h, "feed a.py:2", purpose=Purpose.IDLE)
    h.processes[:] = [replace(process, end=S, exit=0) for process in h.processes]
    h.compute(worker, 0, S, h.site("decode a.py:3"))
    for start in range(0, S, 100 * MS):
        h.sleep(main, start, start + 99 * MS, train, waker=feeder)
        for poll in range(start, start + 90 * MS, 10 * MS) if polls else ():
            h.sleep(feeder, poll, poll + 10 * MS - US, feed)
        h.sleep(feeder, start + 90 * MS * polls, start + 99 * MS - US, feed, waker=worker)
    return h


@pytest.mark.parametrize("polls", [False, True])
def test_a_wait_is_followed_through_those_who_only_pass_it_on(polls):
    run = relay(polls=polls).run(S, cuts=[40, 90])
    (place,) = (place for place in run.waits if not place.for_work)
    assert (place.on, place.count, place.total_ns, place.max_ns) == ("a pipe", 10, 990 * MS, 99 * MS)
    assert enders(run, place)["worker", "decode"] > 0.99 * place.total_ns
    verdict = from_run(run).verdict
    assert verdict.state == "limited"
    assert "waits in train (a.py:1) for a pipe, >99% of its time" in verdict.summary
    assert "worker of pid 200 ran in decode (a.py:3)" in verdict.summary


def test_a_wake_up_that_came_later_is_not_taken_for_the_cause():
    h = history()
    main, ticker, client = map(h.thread, ("main", "ticker", "client"))
    tick = waiting(h, "tick a.py:2", EPOLL)
    h.sleep(main, 0, 100 * MS, waiting(h, "work a.py:1"), waker=ticker)
    h.sleep(ticker, 0, 100 * MS - US, tick)
    h.sleep(ticker, 100 * MS + US, 200 * MS, tick, waker=client)
    run = h.run()
    assert enders(run, run.waits[1]) == {("ticker", "tick"): pytest.approx(100 * MS, rel=0.01)}


def test_waiting_for_work_and_inside_it_are_different_states():
    run = relay(polls=False).run(S)
    states = {(run.threads[row["thread"]].name, State(row["state"])) for b in run.intervals() for row in b}
    assert states == {("main", State.WAIT_OTHER), ("feeder", State.IDLE)}
    assert run.locks == []


def test_a_thread_that_slept_before_the_watching_began_is_not_taken_to_run():
    h = history()
    early, never = h.thread("early"), h.thread("never")
    idle = {"needs": (Need(Resource.CLIENT, "port 80"),), "purpose": Purpose.IDLE}
    h.add(
        Snapshot(
            1, 10 * MS, (ThreadState(early, "syscall", needs=(PIPE,)), ThreadState(never, "syscall", **idle))
        )
    )
    h.compute(early, 395 * MS, S)
    run = h.run(S)
    assert [(t.other_wait_ns, t.idle_ns, t.running_ns) for t in run.threads] == [
        (400 * MS, 0, 600 * MS),
        (0, S, 0),
    ]
    assert [(place.on, place.for_work) for place in run.waits] == [
        ("a client on port 80", True),
        ("data on a pipe", False),
    ]


def test_after_a_loss_a_thread_runs_only_as_far_as_the_timer_saw_it():
    h = history()
    h.sleep(h.thread("sleeper"), 0, site=waiting(h, "work a.py:1"))
    h.add(Gap(None, "the ring buffer overflowed", 100 * MS, 200 * MS, 5))
    (thread,) = h.run(S).threads
    assert (thread.other_wait_ns, thread.running_ns, thread.unwatched_ns) == (100 * MS, 0, 900 * MS)


def test_whoever_ends_a_wait_for_an_unreadable_lock_is_blamed_with_its_stack():
    h = history()
    waiter, holder = h.thread("waiter"), h.thread("holder")
    h.wait(waiter, h.lock(kind=Kind.FUTEX), 0, 100 * MS, h.site("get"), waker=holder)
    h.compute(holder, 0, 100 * MS, h.site("fill"))
    run = h.run()
    (row,) = run.blame
    assert (run.holder_name(row), run.sites[row.site].frames[0].function, row.estimated) == (
        "holder",
        "fill",
        True,
    )


def long_hold(ready_ns=0, waiter_ready_ns=0, flags=0, **process):
    h = history(Level.GIL, **process)
    holder, waiter = h.thread("holder"), h.thread("waiter")
    h.hold(holder, GIL, 0, 300 * MS)
    h.wait(waiter, GIL, 0)
    h.hold(waiter, GIL, 300 * MS, 301 * MS)
    h.ready(holder, 10 * MS, 10 * MS + ready_ns, flags)
    h.ready(waiter, 5 * MS, 5 * MS + waiter_ready_ns)
    return h.run()


def test_a_holder_is_blamed_only_for_the_time_in_which_it_could_have_let_go():
    assert [(f.kind, f.cost_ns) for f in find_all(long_hold())] == [("gil-hog", 300 * MS)]
    assert [f.cost_ns for f in find_all(long_hold(200 * MS)) if f.kind == "gil-hog"] == [100 * MS]
    assert kinds(long_hold(280 * MS)) == ["cpu-starved"]
    assert kinds(long_hold(waiter_ready_ns=280 * MS)) == []
    time = long_hold(200 * MS).locks[0].holder_time
    assert (time.running_ns, time.ready_ns) == pytest.approx((100 * MS, 200 * MS), rel=0.01)


@pytest.mark.parametrize(("flags", "found"), [(Flag.HOLDS_GIL, ["gil-hog"]), (0, [])])
def test_a_thread_that_a_waiter_named_is_no_hog_once_it_sleeps_without_the_gil(flags, found):
    h = history(Level.WAITS)
    holder, waiter = h.thread("holder"), h.thread("waiter")
    h.wait(waiter, GIL, 0, 300 * MS, holder=holder)
    h.sleep(holder, 10 * MS, 300 * MS, flags=flags)
    assert kinds(h.run()) == found


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({}, "had no CPU, for up to 280 ms at a time. That cost other threads 280 ms."),
        ({"flags": Flag.STOPPED}, "while it was stopped"),
        ({"throttled_ns": 250 * MS, "cpu_limit": 0.5}, "may use 0.5 CPUs, and was throttled for 250 ms"),
    ],
)
def test_starvation_says_its_cause(how, words):
    (finding,) = find_all(long_hold(280 * MS, **how))
    assert (finding.severity, words in finding.summary) == ("info", True), finding.summary


@pytest.mark.parametrize(("wakers", "found"), [("bca", ["pool-starved"]), ("ppp", []), ("pab", [])])
def test_a_pool_is_passed_around_and_a_queue_from_producers_is_not(wakers, found):
    h = history()
    threads = {name: h.thread(name) for name in "abcp"}
    site = waiting(h, "checkout a.py:1", QUEUE)
    for start in range(0, S, 100 * MS):
        for waiter, waker in zip("abc", wakers, strict=True):
            h.sleep(threads[waiter], start, start + 80 * MS, site, waker=threads[waker])
    assert kinds(h.run(S)) == found


def test_a_pool_that_each_thread_takes_back_until_it_is_done_is_a_pool():
    h = history()
    line = [h.thread(name) for name in "abcd"]
    site = waiting(h, "checkout a.py:1", QUEUE)
    for turn, start in enumerate(range(0, 900 * MS, 100 * MS)):
        holder, *behind = line[turn // 3 :]
        for waiter in behind:
            h.sleep(waiter, start, start + 98 * MS, site, waker=holder)
    assert kinds(h.run(S)) == ["pool-starved"]


@pytest.mark.parametrize("cuts", [(), range(0, 60, 3)])
@pytest.mark.parametrize("native", [False, True])
def test_only_one_long_callback_blocks_a_loop(native, cuts):
    h = history()
    loop, base = h.thread("loop"), ["run a.py:9"] if native else [HANDLE, "run a.py:9"]
    select = h.site(*["select selectors.py:1"] * (not native), "run a.py:9", need=EPOLL, purpose=Purpose.IDLE)
    quick, crunch = h.site("quick a.py:1", *base), h.site("crunch a.py:2", *base)
    h.sleep(loop, 0, 10 * MS, select, flags=Flag.NEW_CONTEXT)
    for start in range(10 * MS, 310 * MS, 10 * MS):  # many short ones, and no sleep between them
        h.compute(loop, start, start + 10 * MS, quick, Flag.NEW_CONTEXT)
    h.compute(loop, 310 * MS, 460 * MS, crunch, Flag.NEW_CONTEXT)
    h.sleep(loop, 460 * MS, 800 * MS, select, flags=Flag.NEW_CONTEXT)
    nap = h.site("nap a.py:3", *base, need=SLEEP, purpose=Purpose.WORKING)
    h.sleep(loop, 801 * MS, 1000 * MS, nap, flags=Flag.NEW_CONTEXT)
    h.ready(loop, 1010 * MS, 1300 * MS)
    h.sleep(loop, 1001 * MS, 1300 * MS, nap, flags=Flag.NEW_CONTEXT)  # it slept for 9 ms, and then had no CPU
    assert sorted(f.summary for f in find_all(analyze([h.recording(cuts=cuts)]))) == [
        "The event loop of loop was blocked for 150 ms in crunch (a.py:2), which computed.",
        "The event loop of loop was blocked for 199 ms in nap (a.py:3), which slept.",
    ]
