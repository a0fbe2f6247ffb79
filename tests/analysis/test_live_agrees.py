"""`top` and --stop-on must find what `report` finds in a trace that ends at the same moment."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from gilscope.analysis.findings import find_all
from gilscope.analysis.run import Live, analyze
from gilscope.tracefile.events import EVENT, ORDER, Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.levels import Level
from gilscope.tracefile.recording import Recording
from gilscope.tracefile.records import Coverage, Gap, Snapshot, ThreadState, Wait
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.analysis.history import GIL, MS, US, History, S

SCENE_NS = 100 * MS  # Every scene is over within this time.


class Program(History):
    """Plays scenes one after another. Each has two of the threads, and two of the locks."""

    def __init__(self, scenes):
        super().__init__()
        self.threads = [self.thread(name) for name in ("main", "one", "two")]
        self.locks = [self.lock("a"), self.lock("b"), self.lock(), self.lock("guard", Kind.GUARD)]
        self.outer, self.watchdog = self.lock("outer"), self.lock("watchdog", Kind.PY_THREAD)
        self.takes = {lock: self.site(f"take_{number}") for number, lock in enumerate(self.locks)}
        self.works = {thread: self.site(f"work_{thread} app.py:1") for thread in self.threads}
        self.blocks = {lock: self.site(f"block_{number} app.py:2") for number, lock in enumerate(self.locks)}
        self.guarding = None  # the thread that holds the watchdog's lock
        self.starts, self.end = [], MS
        for scene, thread, other, lock, second, pause in scenes:
            self.starts.append(self.end)
            threads = self.threads[thread], self.threads[(thread + other) % 3]
            getattr(self, scene)(self.end, *threads, self.locks[lock], self.locks[(lock + second) % 4])
            self.end += SCENE_NS + pause

    def nest(self, time, thread, _, lock, second, *also_held):
        self.hold(thread, lock, time, time + 3 * US, self.takes[lock])
        self.hold(thread, second, time + US, time + 2 * US, self.takes[second])
        for held in lock, *also_held, *[self.watchdog] * (self.guarding == thread):
            self.order(time + US, thread, held, second, self.takes.get(held, 0), self.takes[second])

    def nest_in_outer(self, time, thread, other, lock, second):
        self.hold(thread, self.outer, time, time + MS, self.works[thread])
        self.nest(time + US, thread, other, lock, second, self.outer)

    def nest_in_unseen_outer(self, time, thread, other, lock, second):
        """The take of the outer lock is lost, and only its release is seen."""
        self.add(Gap(None, "the ring buffer overflowed", time, time + 1, 1))
        self.guarding = None
        self.nest(time + US, thread, other, lock, second)
        self.event(Type.RELEASE, time + 20 * MS, thread, self.outer)

    def pass_watchdog(self, time, thread, *_):
        if self.guarding:
            self.event(Type.RELEASE, time, self.guarding, self.watchdog)
        self.hold(thread, self.watchdog, time + US, site=self.works[thread])
        self.guarding = thread

    def contend(self, time, thread, other, lock, _):
        self.hold(thread, lock, time, time + MS, self.takes[lock])
        self.wait(other, lock, time + US, time + MS, self.takes[lock], holder=thread)
        self.hold(other, lock, time + MS + 1, time + 2 * MS, self.takes[lock])

    def hog(self, time, thread, other, *_, site=None):
        self.hold(thread, GIL, time, time + 55 * MS)
        self.wait(other, GIL, time + US, holder=thread)
        self.sample(time + 2 * US, thread, site or self.works[thread], by=other)
        self.hold(other, GIL, time + 55 * MS + 1, time + 56 * MS)

    def block_with_gil(self, time, thread, other, lock, second):
        self.hog(time, thread, other, site=self.blocks[lock])
        self.wait(thread, lock, time + MS, time + 54 * MS, self.takes[lock], flags=Flag.HOLDS_GIL)

    def fork(self, time, thread, other, lock, _):
        self.hold(other, lock, time, time + MS, self.takes[lock])
        child = self.process(start=time + US, end=time + 2 * MS, parent=1)
        self.event(Type.FORK, time + US, thread, site=self.works[thread], arg=child)

    def deadlock(self, time, thread, other, lock, second):
        states = tuple(
            ThreadState(
                who, "waiting", self.takes[wanted], waits_for=Wait(wanted.key, wanted.kind, self.tid(by))
            )
            for who, wanted, by in ((thread, lock, other), (other, second, thread))
        )
        for snapshot_time in time, time + 50 * MS:
            self.add(Snapshot(1, snapshot_time, states))

    def send(self, sink, start, end):
        """Gives a sink all that happened after `start` and up to `end`."""
        for process in self.processes:
            if process.start <= end and (process.end is None or process.end > start):
                ended = process.end is not None and process.end <= end
                sink.add(process if ended else replace(process, end=None))
                for level in Level.WAITS, Level.LOCKS:
                    sink.add(Coverage(process.id, level, process.start, process.end if ended else end))
        for record in self.records:
            if start < getattr(record, "time", getattr(record, "start", 0)) <= end:
                sink.add(record)
        sink.add_orders(np.array([row for row in self.orders if start < row[0] <= end], ORDER))
        if events := sorted((row for row in self.events if start < row[0] <= end), key=lambda row: row[0]):
            sink.add_events(np.array(events, EVENT))


def verdicts(run):
    return {(finding.kind, finding.id, finding.severity) for finding in find_all(run)}


def assert_agreement(program, moments):
    """Reads a live analysis at each moment, and compares it with a report. Returns the last verdicts."""
    live, shown_live, shown_in_reports = Live(program.header), set(), set()
    moments = sorted({*moments, program.end})
    for sent, moment in pairwise([-1 - Live.LAG_NS, *moments]):
        program.send(live, sent + Live.LAG_NS, moment + Live.LAG_NS)
        trace = Recording(program.header)
        program.send(trace, -1, moment)
        reading, report = verdicts(live.read()), verdicts(analyze([trace]))
        # An inversion stays in every reading. A stall is shown while it lasts, and `top` remembers it.
        if not any(kind == "deadlock" for kind, *_ in report):
            assert {v for v in reading ^ report if v[0] == "lock-order-inversion"} == set()
        shown_live |= reading
        shown_in_reports |= report
        assert shown_live == shown_in_reports
    return {(kind, severity) for kind, _, severity in report}


SCENES = st.lists(
    st.tuples(
        st.sampled_from(
            ["nest", "nest_in_outer", "nest_in_unseen_outer"] * 3
            + ["pass_watchdog", "contend", "contend", "hog", "block_with_gil", "fork", "deadlock"]
        ),
        st.integers(0, 2),
        st.integers(1, 2),
        st.integers(0, 3),
        st.sampled_from([1, 3, 3, 1, 2]),
        st.sampled_from([0, 0, 2 * S, 7 * S]),  # The longest lets the live analysis forget.
    ),
    min_size=4,
    max_size=14,
)
# Each is a scene, and a time from its start.
MOMENTS = st.lists(
    st.tuples(st.integers(0, 13), st.integers(0, 99).map(lambda ms: ms * MS + 5 * US)), max_size=6
)


@pytest.mark.parametrize("examples", [15, pytest.param(100, marks=pytest.mark.full)])
def test_live_readings_show_what_reports_do(examples):
    nests = [("nest", 0, 1, 0, 1, 0), ("nest", 1, 1, 1, 3, 0)]

    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(scenes=SCENES, moments=MOMENTS)
    @example(scenes=[*nests, ("deadlock", 0, 1, 0, 1, 0)], moments=[(2, MS)])
    @example(scenes=[nests[0], ("block_with_gil", 0, 1, 0, 1, 0), nests[0]], moments=[(1, 4 * MS + 5 * US)])
    def check(scenes, moments):
        program = Program(scenes)
        assert_agreement(program, [program.starts[scene % len(scenes)] + time for scene, time in moments])

    check()


def scene(name, thread, lock=0, second=1):
    return name, thread, 1, lock, second, 7 * S


@pytest.mark.parametrize(
    ("scenes", "severity"),
    [
        ([scene("nest_in_unseen_outer", 0), scene("nest_in_outer", 1, 1, 3)], "warning"),
        ([scene("nest", 0), scene("nest_in_unseen_outer", 0), scene("nest_in_outer", 1, 1, 3)], "error"),
        ([scene("contend", 0, 2), scene("nest", 0, 0, 2), scene("nest", 1, 2, 2)], "error"),
        ([scene("nest", 0, 3, 1), scene("hog", 0), scene("nest", 1, 0, 3)], "error"),
        (
            [
                *(
                    scene("pass_watchdog", 0),
                    scene("nest", 0),
                    scene("pass_watchdog", 1),
                    scene("nest", 1, 1, 3),
                ),
                *(scene("nest_in_unseen_outer", 2, 2), scene("contend", 2)),
            ],
            "error",
        ),
    ],
    ids=["an unseen hold", "an order repeated under one", "contention", "a guard's rivals", "a watchdog"],
)
def test_what_a_verdict_rests_on_outlasts_its_period(scenes, severity):
    program = Program(scenes)
    found = assert_agreement(program, [start + time for start in program.starts for time in (50 * MS, 6 * S)])
    assert ("lock-order-inversion", severity) in found


def test_a_hog_that_a_reading_cuts_in_two_is_found():
    program = Program([scene("hog", 0)])
    assert assert_agreement(program, [10 * MS, 30 * MS]) == {("gil-hog", "warning")}


def test_a_reading_shows_no_order_before_the_events_that_follow_it():
    """The order rows of the last 100 ms have come, but the release that softens them has not been read."""
    program = Program([scene("nest_in_outer", 1, 1, 3), scene("nest_in_unseen_outer", 0)])
    assert assert_agreement(program, [program.starts[1] - 50 * MS]) == {("lock-order-inversion", "warning")}


def test_a_hold_that_was_spent_blocked_is_no_hog_though_it_outlasts_the_period_of_the_block():
    program = Program([scene("block_with_gil", 0)])
    assert assert_agreement(program, [program.starts[0] + 54_500 * US]) == {
        ("blocked-holding-gil", "warning")
    }


@pytest.mark.parametrize("order_is_seen_first", [True, False])
def test_a_deadlock_stands_for_its_inversion_after_its_snapshots_are_dropped(order_is_seen_first):
    nests, hang = [scene("nest", 0), scene("nest", 1, 1, 3)], scene("deadlock", 0)
    others = [scene("deadlock", 1, 1, 1), scene("deadlock", 2, 0, 2), scene("hog", 0)]
    program = Program([*nests, hang, *others] if order_is_seen_first else [hang, *others, *nests])
    moments = [start + 99 * MS for start in program.starts[2 * order_is_seen_first :]]
    assert {kind for kind, _ in assert_agreement(program, moments)} == {"deadlock", "gil-hog"}
