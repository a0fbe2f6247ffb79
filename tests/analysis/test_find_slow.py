"""The findings about time lost, those of free-threaded builds, and merging across ranks."""

import pytest
from gilscope.analysis.findings import find_all
from gilscope.analysis.run import analyze
from gilscope.tracefile.events import Type
from gilscope.tracefile.records import Frame, Owner

from tests.analysis.history import GIL, MS, US, History


def hog(length, **process):
    h = History(**process)
    main, beat = h.thread("main"), h.thread("heartbeat")
    h.hold(main, GIL, 0, length)
    h.wait(beat, GIL, 0, length, holder=main)
    h.hold(beat, GIL, length, length + MS)
    decoder = Frame("raw_decode", "/usr/lib/python3.11/json/decoder.py", 353, python=True)
    loads = Frame("loads", "/usr/lib/python3.11/json/__init__.py", 346, python=True)
    h.sample(5 * MS, main, h.site(decoder, loads, "load_json app.py:7"), by=beat)
    return h


def test_a_long_hold_is_a_hog_that_names_the_users_function_and_its_cost():
    [finding] = find_all(hog(700 * MS).run())
    assert (finding.kind, finding.cost_ns) == ("gil-hog", 700 * MS)
    assert finding.summary == (
        "main kept heartbeat waiting for the GIL for 700 ms, in json.loads, called from load_json (app.py:7)."
    )
    assert find_all(hog(30 * MS).run()) == []


@pytest.mark.parametrize(
    ("lengths", "note"),
    [
        ((700, 1, 1, 1), "Seen only on rank 0, of 4 ranks."),
        ((700, 700, 1, 700), "Seen on every rank but rank 2."),
        ((700, 700), "Seen on all 2 ranks."),
    ],
)
def test_equal_findings_of_several_traces_are_one_that_names_the_odd_rank(lengths, note):
    traces = [hog(n * MS, rank=rank, host=f"node{rank}").recording() for rank, n in enumerate(lengths)]
    [finding] = find_all(analyze(traces))
    assert (finding.notes, finding.cost_ns) == ((note,), lengths.count(700) * 700 * MS)


@pytest.mark.parametrize("waiter", [True, False])
def test_sleeping_on_a_lock_with_the_gil_is_reported_once_and_only_if_others_waited(waiter):
    h = History()
    main, owner, other, lock = h.thread("main"), h.thread("owner"), h.thread("other"), h.lock("pool")
    h.hold(owner, lock, 0, 200 * MS, h.site("refill"))
    h.hold(main, GIL, 0, 201 * MS)
    h.wait(main, lock, 1 * MS, 200 * MS, h.site("borrow"), holder=owner, flags=1)
    if waiter:
        h.wait(other, GIL, 100 * MS, 201 * MS, holder=main)
    assert [(f.kind, f.cost_ns) for f in find_all(h.run())] == [("blocked-holding-gil", 100 * MS)] * waiter


@pytest.mark.parametrize(("away", "expected"), [(50 * US, ["gil-convoy"]), (20 * MS, [])])
def test_a_convoy_needs_short_calls(away, expected):
    h = History()
    server, crunch, site = h.thread("server"), h.thread("crunch"), h.site("serve app.py:5")
    time = 0
    for _ in range(41):
        h.hold(server, GIL, time, time + 10 * US)
        back = time + 10 * US + away
        h.hold(crunch, GIL, time + 20 * US, back + 5 * MS)
        h.wait(server, GIL, back, back + 5 * MS + US, site, holder=crunch)
        time = back + 5 * MS + 2 * US
    assert [finding.kind for finding in find_all(h.run())] == expected


@pytest.mark.parametrize(
    ("library", "owner", "expected"),
    [
        ("cache.so", Owner.PROGRAM, "warning"),
        ("_random.cpython-314t.so", Owner.PROGRAM, "info"),
        ("python", Owner.INTERPRETER, "info"),
    ],
)
def test_a_suspended_section_is_a_warning_in_an_extension(library, owner, expected):
    h = History(free_threaded=True)
    main, lock = h.thread("main"), h.lock(kind=7)
    site = h.site("__del__ app.py:4", Frame("cache_clear", library=library, owner=owner), sections=(1,))
    h.event(Type.SUSPEND, 1 * MS, main, lock, site)
    h.event(Type.RESUME, 2 * MS, main, lock, arg=1)
    [finding] = find_all(h.run())
    assert finding.severity == expected
    assert (
        "in cache_clear when it blocked in __del__ (app.py:4), and another thread came in" in finding.summary
    )


def test_an_import_that_turns_the_gil_on_is_named():
    h = History(free_threaded=True)
    h.event(Type.GIL_ENABLED, MS, h.thread("main"), site=h.site("<module> app.py:1", text="legacy"))
    [finding] = find_all(h.run())
    assert (finding.kind, finding.summary.split()[1]) == ("gil-reenabled", "legacy")
