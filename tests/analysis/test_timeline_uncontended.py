"""Setting uncontended holds aside must change no result."""

import random
from collections import Counter

import numpy as np
import pytest
from gilscope.analysis.timeline import stream
from gilscope.tracefile.events import Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.records import Coverage
from history import GIL, US, History


def mostly_calm(seed):
    """Three threads that take three locks, nested, and now and then meet."""
    choose = random.Random(seed)
    h = History(switch_interval=20 * US)
    threads = [h.thread(name) for name in "abc"]
    sites = [h.site(f"f{number} app.py:1") for number in range(5)]
    locks = [GIL, h.lock("m"), h.lock("p", Kind.PY_LOCK)]
    for site in sites:  # so that they are numbered alike, whichever events are set aside
        h.sample(0, threads[0], site)
    holders, waiting, time = {}, {}, 0
    for _ in range(2500):
        time += choose.randrange(1, 5 * US)
        thread, site = choose.choice(threads), choose.choice(sites)
        lock = waiting.get(thread) or choose.choice(locks)
        holder, pending = holders.get(lock), lock.kind == Kind.MUTEX
        if holder == thread:
            h.event(Type.RELEASE, time, thread, lock)
            del holders[lock]
        elif holder is None:
            woken = waiting.pop(thread, None)
            if woken and lock != GIL:
                h.event(Type.WOKEN, time, thread, lock)
            if not (woken and pending):
                sited = lock != GIL or choose.random() < 0.03
                h.hold(thread, lock, time, site=site * sited, flags=Flag.PENDING * pending)
            holders[lock] = thread
        elif not waiting and choose.random() < 0.03:
            if pending:
                h.hold(thread, lock, time, site=site, flags=Flag.PENDING)
            h.wait(thread, lock, time, site=site, holder=holder)
            waiting[thread] = lock
        elif choose.random() < 0.02:
            h.sample(time, holder, site, lock)
        elif choose.random() < 0.005:
            h.event(Type.THROW, time, holder, site=site)
    if seed % 2:
        h.add(Coverage(1, Level.WAITS, 0, time))
        for fifth in 0, 2, 4:
            h.add(Coverage(1, Level.LOCKS, time * fifth // 5, time * (fifth + 1) // 5))
    return h


def results(run):
    intervals = Counter(np.concatenate(list(run.intervals())).tolist())
    details = (
        run.rare_events,
        run.open_holds,
        run.open_waits,
        run.long_holds,
        run.blocked_with_gil,
        run.convoys,
    )
    return run.processes, run.threads, run.locks, Counter(run.blame), intervals, details


@pytest.mark.parametrize("seed", range(8))
def test_results_are_the_same_with_uncontended_holds_set_aside(monkeypatch, seed):
    monkeypatch.setattr(stream, "BATCH_EVENTS", 300 if seed % 4 < 2 else stream.BATCH_EVENTS)
    h, real, found = mostly_calm(seed), stream.uncontended_holds, []

    def counted(*arguments):
        takes, releases = real(*arguments)
        found.extend(takes)
        return takes, releases

    monkeypatch.setattr(stream, "uncontended_holds", counted)
    run = h.run()
    assert len(found) > 30
    fast = results(run)
    monkeypatch.setattr(stream, "uncontended_holds", lambda *arguments: (np.empty(0, int),) * 2)
    assert fast == results(h.run())
