"""The cycle search against brute force, on seeded random lock histories, and its cost on large ones."""

import random
from itertools import combinations, pairwise, permutations, product

import pytest
from gilscope.analysis.findings import find_all, selection
from gilscope.analysis.findings.lock_order import search
from gilscope.tracefile.events import Flag
from gilscope.tracefile.kinds import Kind
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.analysis.history import History

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def rings(nodes):
    for size in range(2, len(nodes) + 1):
        for ring in permutations(nodes, size):
            if ring[0] == min(ring):
                yield ring, list(zip(ring, ring[1:] + ring[:1], strict=True))


@seeded
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.lists(st.integers(0, 4), min_size=2, max_size=3, unique=True)),
        min_size=3,
        max_size=9,
    )
)
def test_every_error_can_hang_and_every_order_that_can_hang_is_on_one(nestings):
    h = History()
    threads, locks = [h.thread(f"t{n}") for n in range(3)], [h.lock(f"m{n}") for n in range(5)]
    ways = {}
    for number, (thread, nesting) in enumerate(nestings):
        for depth, wanted in enumerate(nesting):
            for held in nesting[:depth]:
                h.order(10 * number + depth, threads[thread], locks[held], locks[wanted])
                ways.setdefault((held, wanted), []).append((thread, set(nesting[:depth])))

    def can_hang(sides):
        apart = all(not one[1] & other[1] for one, other in combinations(sides, 2))
        return apart and len({thread for thread, _ in sides}) > 1

    cycles = [
        frozenset((f"m{a}", f"m{b}") for a, b in steps)
        for _, steps in rings(range(5))
        if any(map(can_hang, product(*(ways.get(step, []) for step in steps))))
    ]
    found = [finding for finding in find_all(h.run()) if finding.severity == "error"]
    errors = [frozenset((edge.held, edge.wanted) for edge in finding.cycle) for finding in found]
    assert len(errors) == len(set(errors))
    assert {cycle for cycle in cycles if len(cycle) == 2} <= set(errors) <= set(cycles)

    def contains_an_error(cycle):
        return any(set(finding.locks) < {held for held, _ in cycle} for finding in found)

    assert not any(map(contains_an_error, errors))
    left_out = {edge for cycle in cycles if contains_an_error(cycle) for edge in cycle}
    assert set().union(*cycles) - left_out <= set().union(*errors)


class Job(History):
    """Takes Python's locks inside each other, each at a place that is named after its part."""

    def __init__(self):
        super().__init__()
        self.one, self.two, self.places = self.thread("one"), self.thread("two"), {}

    def new(self, part):
        if part not in self.places:
            self.places[part] = self.site(f"take_{part} app.py:1", variable=part)
        return self.lock(kind=Kind.PY_LOCK), self.places[part]

    def nest(self, thread, *locks):
        for depth, (wanted, site) in enumerate(locks):
            time = len(self.orders)
            for held, held_site in locks[:depth]:
                self.order(
                    time, thread, held, wanted, held_site, site, flags=Flag.PROVEN, held_flags=Flag.PROVEN
                )


def lock_for_each_batch(job, size):
    table = job.new("table")
    for _ in range(size):
        batch = job.new("batch")
        job.nest(job.one, table, batch), job.nest(job.one, batch, table)
    return table


def thread_for_each_request(job, size):
    table, log = job.new("table"), job.new("log")
    for number in range(size):
        thread, request = job.thread(f"t{number}"), job.new("request")
        job.nest(thread, table, request), job.nest(thread, request, log), job.nest(thread, request, table)


def gated_requests(job, size):
    gate, a, b = map(job.new, ("gate", "a", "b"))
    for number in range(size):
        thread, request = (job.one, job.two)[number % 2], job.new("request")
        job.nest(thread, gate, request, a, b), job.nest(thread, gate, b, a, request)


def transfers(job, size, threads=2, gates=(), shortest=2):
    accounts, chance, taken = [job.new("account") for _ in range(size // 4)], random.Random(1), set()
    for number in range(size):
        pair = tuple(chance.sample(accounts, 2))
        if shortest == 2 or pair[::-1] not in taken:
            taken.add(pair)
            job.nest((job.one, job.two)[number % threads], *gates, *pair)


def ring(job, size):
    forks = [job.new("fork") for _ in range(size)]
    for number, pair in enumerate(pairwise([*forks, forks[0]])):
        job.nest((job.one, job.two)[number % 2], *pair)


SHAPES = {
    "a lock for each batch": (lock_for_each_batch, 0),
    "a thread for each request": (thread_for_each_request, 0),
    "requests under a gate": (gated_requests, 0),
    "transfers": (transfers, 1),
    "transfers, no two opposite": (lambda job, size: transfers(job, size, shortest=3), 1),
    "transfers by one thread": (lambda job, size: transfers(job, size, threads=1), 0),
    "transfers under a gate": (lambda job, size: transfers(job, size, gates=[job.new("gate")]), 0),
    "one ring": (ring, 1),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [500, pytest.param(20_000, marks=pytest.mark.full)])
def test_the_search_takes_a_few_steps_for_each_order(monkeypatch, shape, size):
    monkeypatch.setattr(search, "BASE_STEPS", 0)
    job, (fill, errors) = Job(), SHAPES[shape]
    fill(job, size)
    assert [finding.severity for finding in find_all(job.run()) if finding.severity != "info"] == [
        "error"
    ] * errors


def test_transfers_have_one_id_however_long_their_shortest_cycle_is():
    found = []
    for shortest in 2, 3:
        transfers(job := Job(), 500, shortest=shortest)
        found += [finding for finding in find_all(job.run()) if finding.severity == "error"]
    assert (len(found[0].cycle) < len(found[1].cycle), found[0].id) == (True, found[1].id)


def test_a_cycle_among_many_harmless_ones_is_found():
    job = Job()
    table, batch = lock_for_each_batch(job, 500), job.new("batch")
    transfers(job, 500, gates=[table])
    log = job.new("log")
    job.nest(job.one, table, batch), job.nest(job.two, batch, log), job.nest(job.one, log, table)
    [error] = [finding for finding in find_all(job.run()) if finding.severity != "info"]
    assert sorted(edge.thread for edge in error.cycle) == ["one", "one", "two"]


def test_a_search_that_reaches_its_limit_says_so_and_fails_the_gate(monkeypatch):
    monkeypatch.setattr(search, "BASE_STEPS", 0)
    monkeypatch.setattr(search, "STEPS_FOR_EACH_ORDER", 0)
    job = Job()
    ring(job, 3)
    run = job.run()
    [finding] = find_all(run)
    assert (run.complete, finding.severity) == (True, "warning")
    assert any("limit" in reason for reason in selection.parse("error").failures(run, [finding]))
