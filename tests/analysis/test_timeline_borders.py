"""What the timeline does where watching stops or starts, PyGILState spans, and estimated blame."""

import pytest
from gilscope.analysis.model import Held, State
from gilscope.analysis.run import analyze
from gilscope.analysis.timeline import stream
from gilscope.tracefile.events import Type
from gilscope.tracefile.levels import Level
from gilscope.tracefile.records import Coverage
from history import GIL, MS, US
from test_timeline import spans, two


@pytest.fixture(autouse=True, params=[1, stream.BATCH_EVENTS], ids=["event by event", "in one batch"])
def batch(request, monkeypatch):
    monkeypatch.setattr(stream, "BATCH_EVENTS", request.param)


def test_gilstate_spans_nest_and_end_with_their_thread_or_window():
    h, a, b = two()
    for level, start, end in (Level.WAITS, 0, 1000), (Level.GIL, 0, 500), (Level.GIL, 600, 1000):
        h.add(Coverage(1, level, start, end))
    for thread, ensures, releases in (a, (10, 20, 40, 400, 900), (5, 30, 50, 60, 700)), (b, (15,), ()):
        for time in ensures:
            h.event(Type.ENSURE, time, thread)
        for time in releases:
            h.event(Type.ENSURE_RELEASE, time, thread)
    h.event(Type.THREAD_EXIT, 70, b)
    run = h.run(1000)
    own = [(10, 60), (20, 30), (40, 50), (400, 500), (900, 1000)]
    assert spans(run, State.GILSTATE) == [*(("a", *span) for span in own), ("b", 15, 70)]
    assert spans(run, State.GILSTATE, start=16, end=17) == [("a", 10, 60), ("b", 15, 70)]


def test_a_gil_wait_ends_with_its_window_and_a_mutex_wait_does_not():
    h, a, b = two()
    h.add(Coverage(1, Level.WAITS, 0, 1000))
    h.add(Coverage(1, Level.LOCKS, 100, 200))
    h.wait(a, GIL, 150)
    h.wait(a, GIL, 800, 900)
    h.wait(b, h.lock("m"), 150, 700)
    run = h.run(1000)
    assert spans(run, State.WAIT_GIL) == [("a", 150, 200), ("a", 800, 900)]
    assert spans(run, State.WAIT_LOCK) == [("b", 150, 700)]
    assert run.threads[0].gil_wait_ns == 150


def test_polls_after_the_watching_has_ended_lengthen_neither_the_wait_nor_its_blame():
    h, a, b = two()
    h.add(Coverage(1, Level.WAITS, 0, 1000))
    h.wait(b, GIL, 100, 1200, holder=a, timed_out=True)
    h.wait(b, GIL, 1210)
    run = h.run(1300)
    assert spans(run, State.WAIT_GIL) == [("b", 100, 1000)]
    assert (run.locks[0].wait_ns, run.locks[0].wait_max_ns, len(run.open_waits)) == (900, 900, 1)


def test_events_retained_over_a_flight_recorders_cut_count():
    h, a, b = two()
    m = h.lock("m")
    h.add(Coverage(1, Level.LOCKS, 600, 1000))
    h.hold(a, m, 100, site=h.site("take"))
    h.event(Type.FINALIZE, 150, b)
    h.event(Type.THREAD_EXIT, 200, a)
    h.wait(b, m, 300)
    recording = h.recording(1000)
    recording.kept_from = 600
    run = analyze([recording])
    assert run.open_holds == [Held(0, 0, 1, 100)]
    assert [(wait.thread, wait.holder, wait.since) for wait in run.open_waits] == [(1, 0, 300)]
    assert [(row.holder, row.wait_ns) for row in run.blame] == [(0, 400)]
    assert (run.threads[0].exited, [mark.type for mark in run.rare_events]) == (True, [Type.FINALIZE])
    assert (run.start, run.processes[0].covered_ns[Level.LOCKS]) == (600, 400)


def test_unsampled_gil_holds_are_shared_out_like_the_short_sampled_ones_as_estimates():
    h, a, b = two()
    loads, dumps, hog = (h.site(f"{name} app.py:1") for name in ("loads", "dumps", "hog"))
    time = 0
    for length, site in (300 * US, loads), (100 * US, dumps), (50 * MS, hog), (40 * US, 0), (40 * US, 0):
        h.hold(a, GIL, time, time + length)
        h.wait(b, GIL, time)
        if site:
            h.sample(time + 1, a, site)
        h.hold(b, GIL, time + length, time + length + 1)
        time += length + 10 * MS
    assert {(row.site, row.estimated): row.wait_ns for row in h.run().blame} == {
        (loads, False): 300 * US,
        (dumps, False): 100 * US,
        (hog, False): 50 * MS,
        (loads, True): 60 * US,
        (dumps, True): 20 * US,
    }


def test_blame_is_an_estimate_where_holds_were_not_watched():
    h, a, b = two(Level.WAITS)
    h.wait(b, GIL, 0, 100, holder=a)
    assert [(row.holder, row.estimated) for row in h.run().blame] == [(0, True)]
