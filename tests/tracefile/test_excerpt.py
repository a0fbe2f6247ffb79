"""A span is copied out of a growing trace once that has all of it, and with only what belongs to it."""

from dataclasses import replace

import pytest
from gilscope.tracefile.events import Type
from gilscope.tracefile.excerpt import Excerpt
from gilscope.tracefile.levels import Level
from gilscope.tracefile.recording import Recording
from gilscope.tracefile.records import Coverage, Process, Snapshot, Thread

import gilscope
from tests.tracefile.made_up import HEADER, event


@pytest.mark.parametrize(
    ("covered_until", "snapshot_times", "is_complete"),
    [
        (5000, (5100, 5200), True),
        (4999, (5100, 5200), False),
        (6000, (4900, 5200), False),
    ],
)
def test_it_needs_its_own_coverage_and_two_later_snapshots(covered_until, snapshot_times, is_complete):
    trace = Recording(HEADER)
    for process, until, times in (1, covered_until, snapshot_times), (2, 9000, (7000, 8000)):
        trace.add(Process(process, 10 + process, "python", 1000))
        trace.add(Coverage(process, Level.WAITS, 1000, until))
        for time in times:
            trace.add(Snapshot(process, time, (), ()))
    excerpt = Excerpt(pid=11, tid=11, start=2000, end=5000)
    assert excerpt.is_complete_in(trace) == is_complete
    assert not replace(excerpt, pid=99).is_complete_in(trace)


def test_a_thread_lives_in_it_only_as_long_as_it_did_in_the_span(tmp_path):
    lives = {"earlier": (1100, 1900), "within": (2500, 3000), "across": (1200, 7000), "later": (5500, 6000)}
    trace, changes = Recording(HEADER), []
    trace.add(Process(1, 11, "python", 1000, python="3.11.7"))
    trace.add(Coverage(1, Level.WAITS, 1000, 8000))
    for id, (name, (start, end)) in enumerate(lives.items(), 1):
        trace.add(Thread(id, 1, 20 + id, 20 + id, "python", name))
        changes += [(start, Type.THREAD_START, id), (end, Type.THREAD_EXIT, id)]
    for change in sorted(changes):
        trace.add_events(event(*change))
    with (path := tmp_path / "span.gilscope").open("wb") as file:
        Excerpt(pid=11, tid=11, start=2000, end=5000).write(trace, file)
    copied = gilscope.load(path)
    lengths = {each.thread: each.end_ns - each.start_ns for each in copied.threads.itertuples()}
    assert (lengths, copied.complete) == ({"within": 500, "across": 3000, "later": 0}, True)
