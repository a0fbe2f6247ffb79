"""Made-up runs that the tests of the views share."""

import numpy as np
from gilscope.analysis.report import build
from gilscope.tracefile.events import EVENT, Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.records import Coverage, Gap
from gilscope.tracefile.writer import TraceWriter

from gilscope.base.output import create
from tests.analysis.history import GIL, MS, US, History

ODD_NAME = "$\\frac{$ </script><b id=bold>[red]\x1b[2J;\n线程\udc80"


def contended(waiter="worker", **process):
    """One second, with a hog, a wait for a mutex, an idle thread and an inversion."""
    h = History(**process)
    main, worker, logger = h.thread("MainThread"), h.thread(waiter), h.thread("logger")
    cache = h.lock("cache_mutex")
    parse = h.site("parse_all parse.py:12", "main app.py:40")
    serve = h.site("serve app.py:21")
    fill = h.site("Cache::fill()", "refresh app.py:30")
    clear = h.site("Cache::clear()", "evict app.py:35")
    h.hold(worker, GIL, 0, 90 * MS)
    h.hold(main, GIL, 100 * MS, 400 * MS)
    h.sample(250 * MS, main, parse)
    h.wait(worker, GIL, 200 * MS, 401 * MS, site=serve, holder=main)
    h.hold(worker, GIL, 401 * MS, 450 * MS)
    h.hold(main, cache, 500 * MS, 800 * MS, site=fill)
    h.hold(main, GIL, 700 * MS, 750 * MS, site=fill)
    h.order(700 * MS, main, cache, GIL, held_site=fill, site=fill)
    h.wait(worker, cache, 600 * MS, 800 * MS, site=clear, holder=main)
    h.hold(worker, cache, 800 * MS, 820 * MS, site=clear)
    h.hold(worker, GIL, 850 * MS, 900 * MS)
    h.hold(worker, cache, 860 * MS, 870 * MS, site=clear, flags=Flag.HOLDS_GIL)
    h.order(860 * MS, worker, GIL, cache, site=clear)
    h.wait(logger, h.lock(kind=Kind.IDLE), 50 * MS, 900 * MS)
    h.event(Type.FINALIZE, 960 * MS, main)
    return h


def report_of(*histories, end=1000 * MS):
    return build([history.recording(end) for history in histories])


def patchy():
    """Holds are watched for the first 400 ms only, and events are lost from 600 to 700 ms."""
    h = History()
    h.hold(h.thread("MainThread"), GIL, 100 * MS, 200 * MS)
    h.add(Coverage(1, Level.WAITS, 0, 1000 * MS))
    h.add(Coverage(1, Level.LOCKS, 0, 400 * MS))
    h.add(Gap(1, "the ring was full", 600 * MS, 700 * MS, lost=7))
    return h


def paused():
    h = History(free_threaded=True, python="3.14.0")
    main, _ = h.thread("MainThread"), h.thread("worker")
    site = h.site("_PyEval_StopTheWorld", "gc_collect_main", "tidy app.py:8")
    h.hold(main, h.lock(kind=Kind.WORLD), 300 * MS, 380 * MS, site=site)
    return h


def crowd(threads, turns, step=10 * US):
    """Threads take the GIL in turn, each after a wait. In the middle, one waits 20 ms for a mutex."""
    h = History()
    ids = np.array([h.thread(f"worker-{number}") for number in range(threads)])
    site, end = h.site("spin app.py:3"), (turns + 2) * step
    h.wait(h.thread("unlucky"), h.lock("rare_mutex"), end // 2, end // 2 + 20 * MS, site=site, holder=1)
    recording = h.recording(end)
    rare = np.concatenate(list(recording.events()))
    events = np.zeros((turns, 3), EVENT)
    events["thread"] = ids[np.arange(turns) % threads][:, None]
    events["time"] = np.arange(turns)[:, None] * step + [step // 2, step, 2 * step - 1]
    events["type"] = [Type.WAIT, Type.ACQUIRE, Type.RELEASE]
    events["lock"], events["kind"] = GIL
    events["site"][:, 0] = site
    events = np.concatenate([events.ravel(), rare])
    batches = np.array_split(events[np.argsort(events["time"], kind="stable")], turns // 20_000 + 1)
    recording.events = lambda: iter(batches)
    return build([recording])


def fleet(processes, threads=1):
    """Each process is a rank, and waits longer for its mutex than the last. Half hold their GIL at first."""
    h = History(rank=0)
    for number in range(processes):
        process = h.process(rank=number) if number else 1
        mutex = h.lock("rank_mutex", process=process)
        for _ in range(threads):
            worker = h.thread(f"worker-{number}", process)
            h.wait(worker, mutex, 500 * MS, 600 * MS + number * MS)
        start = 200 * MS if number % 2 else 0
        h.hold(worker, GIL, start, start + 100 * MS)
    return h


def write_trace(history, path, end=1000 * MS):
    recording = history.recording(end)
    with create(path) as file:
        writer = TraceWriter(file, recording.header)
        for record in [*history.processes, *history.records, *recording.coverage.values()]:
            writer.add(record)
        for batch in recording.events():
            writer.add_events(batch)
        writer.add_orders(recording.orders())
        writer.close(recording.end)
    return path
