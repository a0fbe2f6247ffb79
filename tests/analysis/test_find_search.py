"""The cycle search against brute force, on seeded random graphs and lock histories."""

from itertools import combinations, permutations, product

import numpy as np
import pytest
from gilscope.analysis.findings import find_all
from gilscope.analysis.findings.lock_order import cycles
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
@given(st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=18))
def test_every_simple_cycle_is_visited_exactly_once(edges):
    found = []
    sources, targets = np.array(sorted(edges), np.int64).reshape(-1, 2).T
    for component in cycles.components(sources, targets):
        list(cycles.search(component, lambda cycle: bool(found.append(cycle)), cycles.Budget(10**6)))
    turned = [cycle[cycle.index(min(cycle)) :] + cycle[: cycle.index(min(cycle))] for cycle in found]
    assert sorted(turned) == sorted(ring for ring, steps in rings(range(6)) if edges.issuperset(steps))


@seeded
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.lists(st.integers(0, 4), min_size=2, max_size=3, unique=True)),
        max_size=8,
    )
)
def test_the_errors_are_the_smallest_ungated_cycles_that_brute_force_finds(nestings):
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

    cycles = {
        frozenset(f"m{n}" for n in ring)
        for ring, steps in rings(range(5))
        if any(map(can_hang, product(*(ways.get(step, []) for step in steps))))
    }
    errors = [frozenset(finding.locks) for finding in find_all(h.run()) if finding.severity == "error"]
    assert len(errors) == len(set(errors))
    assert set(errors) == {cycle for cycle in cycles if not any(other < cycle for other in cycles)}


def test_a_search_that_runs_out_of_budget_says_how_far_it_got():
    everything = {a: [b for b in range(12) if b != a] for a in range(12)}
    lengths = []
    search = cycles.search(everything, lambda cycle: bool(lengths.append(len(cycle))), cycles.Budget(1000))
    assert (next(search), next(search)) == (2, 3)
    with pytest.raises(cycles.OutOfSteps):
        next(search)
    assert (lengths.count(2), lengths.count(3)) == (66, 440)
