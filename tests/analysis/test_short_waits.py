"""Short waits for the GIL that the probes only summed: exact totals, and details from the recorded ones."""

from dataclasses import replace

import pytest
from gilscope.analysis.model import Cause
from gilscope.tracefile.events import SUMMED_TIME_BITS, Type
from gilscope.tracefile.levels import Level

from tests.analysis.history import GIL, MS, US, History


def limited():
    h = History(Level.WAITS, scheduler=True)
    h.header = replace(h.header, max_overhead=10.0)
    return h


def summed(h, time, thread, count, total_ns):
    h.event(Type.SUMMED, time, thread, GIL, arg=count << SUMMED_TIME_BITS | total_ns // US)


@pytest.mark.parametrize("cuts", [(), (3,), (2, 5)])
def test_they_go_to_the_places_and_holders_of_the_short_waits_and_not_to_a_hog(cuts):
    h = limited()
    waiter, brief, hog = map(h.thread, ("waiter", "brief", "hog"))
    read, write, late = (h.site(f"{name} app.py:1") for name in ("read", "write", "late"))
    h.wait(waiter, GIL, 10 * MS, 10 * MS + 300 * US, read, holder=brief, waker=brief)
    h.wait(waiter, GIL, 20 * MS, 20 * MS + 100 * US, write, holder=brief, waker=brief)
    h.wait(waiter, GIL, 100 * MS, 300 * MS, late, holder=hog, waker=hog)
    summed(h, 500 * MS, waiter, 200, 40 * MS)
    run = h.run(1000 * MS, cuts)

    [gil] = (lock for lock in run.locks if lock.name == "GIL")
    assert (gil.contended, gil.summed_waits, gil.wait_ns) == (203, 200, 240 * MS + 400 * US)
    assert gil.wait_p99_ns == pytest.approx(300 * US, rel=0.02)
    assert run.threads[0].gil_wait_ns + run.threads[0].running_ns == 1000 * MS
    blamed = {
        name: sum(b.wait_ns for b in run.blame if run.holder_name(b) == name) for name in ("brief", "hog")
    }
    assert blamed == {"brief": 40 * MS + 400 * US, "hog": 200 * MS}
    places = {run.sites[p.site].frames[0].function: (p.count, p.total_ns, p.sampled) for p in run.waits}
    assert places == {
        "read": (151, 30 * MS + 300 * US, True),
        "write": (51, 10 * MS + 100 * US, True),
        "late": (1, 200 * MS, False),
    }
    assert run.processes[0].gil_contention == pytest.approx(0.2404)


def test_without_a_sample_nobody_is_blamed():
    h = limited()
    waiter, hog = h.thread("waiter"), h.thread("hog")
    h.wait(waiter, GIL, 100 * MS, 300 * MS, holder=hog, waker=hog)
    summed(h, 500 * MS, waiter, 7, 5 * MS)
    run = h.run(1000 * MS)
    assert [(b.cause, b.wait_ns) for b in run.blame] == [(Cause.HELD, 200 * MS), (Cause.UNKNOWN, 5 * MS)]
    assert sum(place.count for place in run.waits) == 8


def test_a_wait_that_was_sent_late_has_the_stack_of_its_next_poll():
    h = limited()
    waiter, hog = h.thread("waiter"), h.thread("hog")
    h.wait(waiter, GIL, 10 * MS, 15 * MS, holder=hog, timed_out=True)
    h.wait(waiter, GIL, 15 * MS + US, 16 * MS, h.site("read app.py:1"), holder=hog, waker=hog)
    run = h.run(100 * MS)
    assert [(run.sites[p.site].frames[0].function, p.count, p.total_ns) for p in run.waits] == [
        ("read", 1, 6 * MS)
    ]
