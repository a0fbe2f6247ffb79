"""The wait graph on made-up snapshots: its rules with their twins, and a brute-force model of it."""

import itertools
from dataclasses import replace

import pytest
from gilscope.analysis.findings import find_all
from gilscope.analysis.findings.waits.hangs import Shape, causes
from gilscope.analysis.findings.waits.moments import Moments
from gilscope.analysis.report import from_run
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.records import GilState, Need, Releaser, Snapshot, ThreadState, Wait
from gilscope.tracefile.resources import Purpose, Resource, Scope
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.analysis.history import GIL, MS, History, S


class Job:
    """A dump of threads that are each in one state throughout."""

    def __init__(self, processes=1):
        self.history = History(level=None)
        for _ in range(processes - 1):
            self.history.process(parent=1)
        self.states = {number: [] for number in range(1, processes + 1)}
        self.fields = {number: {} for number in self.states}
        self._lock = 0x5000

    def thread(self, name, process=1):
        thread = self.history.thread(name, process)
        if not self.states[process]:  # the first is the main thread
            self.history.records[-1] = replace(self.history.records[-1], tid=100 * process)
        self.states[process].append(ThreadState(thread, "running", self.history.site(f"{name} app.py:1")))
        return thread

    def set(self, thread, *frames, **fields):
        site = {"site": self.history.site(*frames)} if frames else {}
        for states in self.states.values():
            states[:] = [replace(s, **fields, **site) if s.thread == thread else s for s in states]

    def locks(self, thread, holder, **fields):
        self._lock += 64
        wait = Wait(self._lock, Kind.PY_RLOCK, self.history.tid(holder), **fields)
        self.set(thread, state="waiting", waits_for=wait, asleep_ns=3 * S)

    def joins(self, thread, other):
        self.set(thread, state="idle", waits_for=Wait(0, Kind.IDLE, self.history.tid(other)), asleep_ns=3 * S)

    def needs(self, thread, resource, *releasers, scope=Scope.NOBODY, frames=(), **fields):
        need = Need(resource, "it", scope, releasers)
        self.set(thread, *frames, **{"state": "syscall", "needs": (need,), "asleep_ns": 3 * S, **fields})

    def by(self, thread):
        record = next(r for r in self.history.records if getattr(r, "tid", None) and r.id == thread)
        return Releaser(100 * record.process, record.tid)

    def run(self):
        for time in (100 * MS, 300 * MS):
            for process, states in self.states.items():
                self.history.add(Snapshot(process, time + process, tuple(states), **self.fields[process]))
        return self.history.run()

    def kinds(self, **options):
        return [finding.kind for finding in find_all(self.run(), **options)]


def process(number):
    return Releaser(100 * number)


# ---- Against a model ----


@st.composite
def jobs(draw):
    """Each thread runs, or waits for any of some threads and processes, perhaps with a way out."""
    homes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=7))
    homes = [sorted(set(homes)).index(home) + 1 for home in homes]
    threads, homes_used = st.integers(0, len(homes) - 1), st.sampled_from(sorted(set(homes)))
    waits = st.tuples(st.sets(threads, max_size=2), st.sets(homes_used, max_size=1), st.integers(0, 7))
    return homes, [draw(st.one_of(waits, waits, waits, st.none())) for _ in homes]


def build(homes, waits):
    job = Job(max(homes))
    ids = [job.thread(f"t{index}", home) for index, home in enumerate(homes)]
    for thread, wait in zip(ids, waits, strict=True):
        if wait:
            releasers = *(job.by(ids[index]) for index in wait[0]), *map(process, wait[1])
            scope = Scope.OUTSIDE if wait[2] == 0 else Scope.NOBODY
            job.needs(thread, Resource.PIPE_ROOM, *releasers, scope=scope, timed=wait[2] == 1)
    return job.run()


def releasers(homes, wait):
    return wait[0] | {index for index, home in enumerate(homes) if home in wait[1]}


def stuck_by_brute_force(homes, waits):
    """A set of threads is stuck if all are blocked, and wait only for each other. Tries every set."""
    blocked = [index for index, wait in enumerate(waits) if wait and wait[2] > 1]
    sets = (set(some) for size in range(len(blocked) + 1) for some in itertools.combinations(blocked, size))
    return set().union(*(some for some in sets if all(releasers(homes, waits[i]) <= some for i in some)))


@settings(max_examples=150, deadline=None)
@given(jobs())
def test_the_stuck_threads_and_their_causes_agree_with_a_brute_force_model(job):
    homes, waits = job
    run = build(homes, waits)
    (graph,) = Moments(run).last
    index = {node: int(node.thread.name[1:]) for node in graph.nodes}
    stuck = stuck_by_brute_force(homes, waits)
    assert {index[node] for node in graph.nodes if node.stuck} == stuck

    hangs = causes(graph)
    explained = {index[node] for hang in hangs for node in (*hang.nodes, *graph.stuck_behind(hang.nodes))}
    assert explained == stuck
    for hang in hangs:
        cycle = [index[node] for node in hang.nodes]
        assert len(set(cycle)) == len(cycle)
        if hang.shape == Shape.CYCLE:
            pairs = zip(cycle, cycle[1:] + cycle[:1], strict=True)
            assert all(after in releasers(homes, waits[before]) for before, after in pairs)
        else:
            assert [releasers(homes, waits[member]) for member in cycle] == [set()]
        # A cause waits on nobody else: all that it leads to leads back to it.
        behind = {*hang.nodes, *graph.stuck_behind(hang.nodes)}
        assert all(releasers(homes, waits[member]) <= {index[n] for n in behind} for member in cycle)
    assert ("deadlock" in [finding.kind for finding in find_all(run)]) == bool(stuck)


def test_waits_that_never_overlapped_are_no_cycle():
    job = Job(2)
    a, b = job.thread("a"), job.thread("b", 2)
    job.needs(a, Resource.PIPE_ROOM, process(2))
    job.needs(b, Resource.PIPE_ROOM, process(1))
    for number, time in ((1, 100), (1, 300), (2, 500), (2, 700)):
        job.history.add(Snapshot(number, time * MS, tuple(job.states[number])))
    assert find_all(job.history.run()) == []


def test_what_is_left_of_a_cycle_when_a_process_is_killed_is_no_second_deadlock():
    job = Job(2)
    parent, child, feeder = job.thread("parent"), job.thread("child", 2), job.thread("feeder", 2)
    job.needs(parent, Resource.CHILD, process(2))
    job.joins(child, feeder)
    job.needs(feeder, Resource.PIPE_ROOM, process(1), Releaser(200, likely=False))
    job.run()
    job.needs(feeder, Resource.PIPE_ROOM, process(2))
    job.history.add(Snapshot(2, 500 * MS, tuple(job.states[2])))
    assert [(each.kind, len(each.processes)) for each in find_all(job.history.run())] == [("deadlock", 2)]


# ---- Rules and their twins ----


def lock_across_event():
    job = Job()
    main, worker = job.thread("main"), job.thread("worker")
    job.needs(main, Resource.EVENT, scope=Scope.PYTHON_THREADS, purpose=Purpose.IDLE)
    job.locks(worker, main)
    return job


def test_a_lock_held_across_an_event_is_an_inferred_deadlock():
    (finding,) = find_all(lock_across_event().run())
    assert (finding.kind, finding.proven) == ("deadlock", False)
    assert finding.summary.startswith(
        "main, in main (app.py:1), holds the RLock at app.py:1 and waits for it to"
    )
    assert "inferred" in finding.notes[0]


@pytest.mark.parametrize(
    ("purpose", "asleep_ns", "kinds"),
    [
        (Purpose.HOUSEKEEPING, 50 * MS, ["deadlock"]),
        (Purpose.HOUSEKEEPING, 4 * S, []),  # it has not gone round yet
        (Purpose.WORKING, 50 * MS, []),  # a timer
    ],
)
def test_only_a_housekeeper_that_has_gone_round_is_no_releaser(purpose, asleep_ns, kinds):
    job = lock_across_event()
    job.needs(job.thread("third"), Resource.TIME, timed=True, purpose=purpose, asleep_ns=asleep_ns)
    assert job.kinds() == kinds


def test_a_signal_handler_may_set_the_event():
    job = lock_across_event()
    job.fields[1] = {"caught_signals": 1 << 9}
    assert job.kinds() == []


def test_an_idle_pool_is_healthy_though_nothing_can_go_on():
    job = Job()
    main, workers = job.thread("main"), [job.thread(f"worker{n}") for n in range(3)]
    job.joins(main, workers[0])
    for worker in workers:
        job.needs(worker, Resource.QUEUE_ITEM, scope=Scope.PYTHON_THREADS, purpose=Purpose.IDLE)
    report = from_run(job.run(), stall_s=1)
    assert (report.findings, report.verdict.state) == ([], "healthy")


def test_workers_that_take_turns_to_wait_for_work_are_idle():
    job = Job()
    first, second = job.thread("first"), job.thread("second")
    job.needs(
        first, Resource.QUEUE_ITEM, scope=Scope.PYTHON_THREADS, purpose=Purpose.IDLE, frames=["w a.py:2"]
    )
    job.locks(second, first)
    job.set(second, "w a.py:1")
    assert job.kinds(stall_s=1) == []


@pytest.mark.parametrize(
    ("other", "kinds"), [(None, ["deadlock"]), ("fill", []), ("elsewhere", ["deadlock"])]
)
def test_the_gil_against_a_librarys_lock_is_a_deadlock_unless_someone_works_there(other, kinds):
    job = Job()
    holder, waiter = job.thread("holder"), job.thread("waiter")
    job.needs(holder, Resource.NATIVE, scope=Scope.THREADS, frames=["get", "a app.py:1"])
    job.set(waiter, "fill", "b app.py:2", state="waiting", waits_for=Wait(GIL.key, Kind.GIL, 1001))
    job.fields[1] = {"gils": (GilState(GIL.key, 1001, 7),)}
    if other:
        job.set(job.thread("third"), "fill" if other == "fill" else "c app.py:3")
    assert [kind for kind in job.kinds() if kind != "gil-hog" or kinds] == kinds


@pytest.mark.parametrize(("child", "kinds"), [("runs", []), ("one call", ["stall"]), ("idle", [])])
def test_a_parent_is_stalled_only_if_its_child_is(child, kinds):
    job = Job(2)
    parent, worker = job.thread("parent"), job.thread("worker", 2)
    job.needs(parent, Resource.CHILD, process(2))
    if child == "idle":
        job.needs(worker, Resource.CLIENT, scope=Scope.OUTSIDE, purpose=Purpose.IDLE)
    job.set(worker, still_ns=3 * S * (child == "one call"))
    found = find_all(job.run(), stall_s=2)
    assert [finding.kind for finding in found] == kinds
    assert all({side.thread for side in finding.evidence} == {"parent", "worker"} for finding in found)


@pytest.mark.parametrize(("stall_s", "state"), [(2, "stalled"), (5, "healthy")])
def test_a_wait_is_a_stall_once_it_is_longer_than_allowed_and_is_named_before(stall_s, state):
    job = Job()
    job.needs(job.thread("main"), Resource.SOCKET_DATA, scope=Scope.OUTSIDE)
    verdict = from_run(job.run(), stall_s=stall_s).verdict
    assert verdict.state == state
    assert "3.00 s" in verdict.summary
    assert "main, in main (app.py:1), waits for data on it" in verdict.summary


def test_a_long_queue_behind_a_deadlock_takes_linear_time_and_is_one_finding():
    job = lock_across_event()
    for number in range(600):
        job.locks(job.thread(f"client{number}"), 1)
    (finding,) = find_all(job.run(), stall_s=1)
    assert "It also blocks 600 more threads" in finding.notes[-1]


@pytest.mark.parametrize(("snapshots_without_holder", "kinds"), [(1, []), (2, ["deadlock"])])
def test_a_process_that_dies_while_it_is_read_has_no_abandoned_lock(snapshots_without_holder, kinds):
    job = Job()
    job.locks(job.thread("main"), job.thread("worker"))
    job.history.add(Snapshot(1, 50 * MS, tuple(job.states[1])))
    for number in range(snapshots_without_holder):
        job.history.add(Snapshot(1, (100 + 200 * number) * MS, tuple(job.states[1][:1])))
    assert [finding.kind for finding in find_all(job.history.run())] == kinds


def test_many_threads_that_stall_at_one_place_are_one_finding():
    job = Job()
    for number in range(300):
        thread = job.thread(f"t{number}")
        job.needs(thread, Resource.SOCKET_DATA, scope=Scope.OUTSIDE, frames=["fetch app.py:7"])
    [finding] = find_all(job.run(), stall_s=2)
    assert (finding.kind, finding.count) == ("stall", 300)
    assert "299 more threads wait there" in finding.notes[-1]


def test_a_cycle_with_a_timeout_is_one_stall():
    job = Job()
    first, second = job.thread("first"), job.thread("second")
    job.locks(first, second, timed=True)
    job.locks(second, first)
    assert job.kinds(stall_s=2) == ["stall"]


def test_a_long_wait_for_a_child_that_has_just_ended_is_no_stall():
    job = Job()
    job.needs(job.thread("main"), Resource.CHILD, scope=Scope.OUTSIDE)
    assert job.kinds(stall_s=2) == []


def test_a_retry_is_one_stall_though_a_snapshot_has_no_stack_of_it():
    job = Job()
    thread = job.thread("reconnect")
    job.needs(thread, Resource.TIME, scope=Scope.OUTSIDE, timed=True, asleep_ns=0)
    (state,) = job.states[1]
    for second, site in (7, state.site), (8, 0), (9, state.site):
        awake = replace(state, site=site, switches=second, still_ns=second * S)
        job.history.add(Snapshot(1, second * S, (awake,)))
    (finding,) = find_all(job.history.run())
    assert (finding.kind, finding.evidence[0].stack[0].function) == ("stall", "reconnect")
