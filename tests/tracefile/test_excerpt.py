"""A span is copied out of a growing trace only once that has all of it."""

from dataclasses import replace

import pytest
from gilscope.tracefile.excerpt import Excerpt
from gilscope.tracefile.levels import Level
from gilscope.tracefile.recording import Recording
from gilscope.tracefile.records import Coverage, Process, Snapshot

from tests.tracefile.made_up import HEADER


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
