"""The rules of lock order: each has a history that must fire and a twin that must not."""

import time
from itertools import permutations

import pytest
from gilscope.analysis.findings import find_all, selection
from gilscope.tracefile.events import Flag, Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.records import Frame, Owner

from tests.analysis.history import GIL, MS, History, Lock

IMPORT = Frame("_find_and_load", "<frozen importlib._bootstrap>", 1, python=True)
PROVEN = {"flags": Flag.PROVEN, "held_flags": Flag.PROVEN}


def severities(h):
    return [finding.severity for finding in find_all(h.run(end=100 * MS))]


def two_threads(**process):
    h = History(**process)
    return h, h.thread("one"), h.thread("two")


def both_orders(h, one, two, a, b, **fields):
    h.order(1 * MS, one, a, b, h.site("take_a"), h.site("ask_b"), **fields)
    h.order(2 * MS, two, b, a, h.site("take_b"), h.site("ask_a"), **fields)


def test_the_gil_and_a_static_mutex_in_both_orders_are_an_error_with_each_sides_stacks():
    h, one, two = two_threads()
    both_orders(h, one, two, h.lock("cache_mutex"), GIL)
    [finding] = find_all(h.run())
    assert (finding.kind, finding.severity) == ("lock-order-inversion", "error")
    assert finding.locks == ("GIL", "cache_mutex")
    assert [(e.thread, e.stack[0].function) for e in finding.evidence] == [
        ("two", "ask_a"), ("one", "take_a"), ("one", "ask_b"),
    ]  # fmt: skip
    assert "Release the GIL before ask_a takes cache_mutex" in finding.advice


def test_either_edge_alone_is_healthy():
    h, one, two = two_threads()
    h.order(1, one, GIL, h.lock("a"))
    h.order(2, two, h.lock("b"), GIL)
    assert severities(h) == []


@pytest.mark.parametrize(
    ("flags", "kind", "expected"),
    [
        (Flag.HOLDS_GIL, Kind.MUTEX, ["error"]),
        (Flag.HOLDS_GIL | Flag.TRY, Kind.MUTEX, []),
        (Flag.HOLDS_GIL, Kind.PY_LOCK, []),
        (0, Kind.MUTEX, []),
    ],
)
def test_one_hold_makes_both_edges_if_it_blocked_with_the_gil(flags, kind, expected):
    h, one, two = two_threads()
    heap = h.lock(kind=kind)
    h.hold(one, heap, 1 * MS, 3 * MS)
    h.hold(two, heap, 4 * MS, 5 * MS)
    h.order(2 * MS, one, heap, GIL, h.site("take"), h.site("ask"), held_flags=flags, held_since=1 * MS)
    assert severities(h) == expected


@pytest.mark.parametrize("kind", [Kind.PY_LOCK, Kind.PY_RLOCK, Kind.PY_MUTEX])
def test_a_lock_that_lets_go_of_the_gil_has_no_edge_from_it(kind):
    h, one, two = two_threads()
    both_orders(h, one, two, GIL, h.lock(kind=kind), **PROVEN)
    assert severities(h) == []


@pytest.mark.parametrize(
    ("with_gil", "company", "static", "expected"),
    [
        (True, True, True, "error"),
        (False, True, True, "info"),
        (True, False, True, "info"),
        (True, True, False, "info"),
    ],
)
def test_a_cycle_on_one_thread_needs_the_gil_company_and_a_shared_lock(with_gil, company, static, expected):
    h = History()
    one = h.thread("one")
    h.thread("other", python=company)
    both_orders(h, one, one, GIL if with_gil else h.lock("a"), h.lock("b" if static else None), **PROVEN)
    assert severities(h) == [expected]


@pytest.mark.parametrize(("shared", "expected"), [((0, 0), "info"), ((0, 1), "info"), ((1, 1), "error")])
def test_a_lock_held_on_both_sides_is_a_gate_unless_both_only_read(shared, expected):
    h, one, two = two_threads()
    a, b, gate = h.lock("a"), h.lock("b"), h.lock("gate", Kind.RWLOCK)
    both_orders(h, one, two, a, b)
    h.order(1 * MS, one, gate, b, held_flags=shared[0] * Flag.SHARED)
    h.order(2 * MS, two, gate, a, held_flags=shared[1] * Flag.SHARED)
    assert severities(h) == [expected]


@pytest.mark.parametrize(
    ("kind", "gil_since", "expected"),
    [(Kind.MUTEX, 0, "info"), (Kind.MUTEX, 20, "error"), (Kind.PY_LOCK, 0, "error")],
)
def test_an_unbroken_gil_is_a_gate_for_native_locks(kind, gil_since, expected):
    h, one, two = two_threads()
    a, b = h.lock(kind=kind), h.lock(kind=kind)
    both_orders(h, one, two, a, b, held_since=10, **PROVEN)
    h.order(1 * MS, one, GIL, b, held_since=0)
    h.order(2 * MS, two, GIL, a, held_since=gil_since)
    assert severities(h) == [expected]


@pytest.mark.parametrize(("released", "expected"), [(MS // 2, "error"), (2 * MS, "warning")])
def test_a_lock_taken_before_the_watching_began_may_be_a_gate(released, expected):
    h, one, two = two_threads()
    a, b, gate = h.lock("a"), h.lock("b"), h.lock("gate")
    both_orders(h, one, two, a, b)
    h.event(Type.RELEASE, released, one, gate)
    h.order(2 * MS, two, gate, a)
    assert severities(h) == [expected]


def test_two_readers_do_not_block_each_other():
    h, one, two = two_threads()
    table = h.lock("table", Kind.RWLOCK)
    h.order(1, one, GIL, table, flags=Flag.SHARED)
    h.order(2, two, table, GIL, held_flags=Flag.SHARED)
    assert severities(h) == []
    h.order(3, one, GIL, table)
    assert severities(h) == ["error"]


def test_a_lock_that_another_thread_releases_is_a_signal_and_gives_no_edge():
    h, one, two = two_threads()
    a, b = h.lock(kind=Kind.PY_LOCK), h.lock(kind=Kind.PY_LOCK)
    both_orders(h, one, two, a, b, **PROVEN)
    assert severities(h) == ["error"]
    h.hold(one, a, 3 * MS)
    h.event(Type.RELEASE, 4 * MS, two, a, flags=Flag.SIGNAL)
    assert severities(h) == []


@pytest.mark.parametrize(("fields", "expected"), [({}, "info"), (PROVEN, "error"), ({"count": 8}, "error")])
def test_a_heap_lock_against_another_needs_evidence_that_it_is_one_object(fields, expected):
    h, one, two = two_threads()
    both_orders(h, one, two, h.lock("static"), h.lock(), **fields)
    assert severities(h) == [expected]


def elsewhere(function):
    return Frame(function, library="libother.so", offset=0x100)


@pytest.mark.parametrize(
    ("asker", "holder", "more_locks", "expected"),
    [
        ("size", "notify", 0, "error"),
        ("size", "notify", 9, "warning"),
        ("Cache::size()", elsewhere("Cache::notify()"), 0, "error"),
        ("Cache::size()", "Queue::notify()", 0, "info"),
        ("size", elsewhere("notify"), 0, "info"),
    ],
)
def test_against_the_gil_it_needs_only_evidence_of_one_class(asker, holder, more_locks, expected):
    h, one, two = two_threads()
    heap, asked = h.lock(), h.site("Mutex::lock()", asker)
    h.order(1, one, GIL, heap, 0, asked)
    h.order(2, two, heap, GIL, h.site("Mutex::lock()", holder), h.site("call_back"))
    for n in range(more_locks):
        h.order(3 + n, one, GIL, h.lock(), 0, asked)
    assert severities(h) == [expected]


@pytest.mark.parametrize(("nested", "expected"), [(False, ["warning"]), (True, [])])
def test_two_mutexes_are_not_one_member_if_their_class_has_several(nested, expected):
    h, one, two = two_threads()
    a, b, start, clean = h.lock(), h.lock(), h.site("Manager::start()"), h.site("Manager::clean()")
    h.order(1, one, GIL, a, 0, start)
    h.order(2, two, GIL, a, 0, start)
    h.order(3, two, b, GIL, clean, h.site("call_back"))
    if nested:
        h.order(4, two, a, h.lock(), start, start)
    assert severities(h) == expected


@pytest.mark.parametrize(("last_since", "expected"), [(1, "info"), (5, "error")])
def test_an_edge_made_only_by_the_hold_that_destroys_its_lock_is_info(last_since, expected):
    h, one, two = two_threads()
    heap = h.lock()
    h.order(0, one, GIL, heap, **PROVEN)
    h.order(2, two, heap, GIL, held_since=1, **PROVEN)
    h.order(6, two, heap, GIL, held_since=last_since, flags=Flag.LAST_HOLD)
    assert severities(h) == [expected]


def test_the_countless_cycles_of_one_thread_pass_the_gate():
    h = History()
    locks, thread = [h.lock(f"m{n}") for n in range(14)], h.thread("one")
    for n, (a, b) in enumerate(permutations(locks, 2)):
        h.order(n, thread, a, b)
    run = h.run()
    found = find_all(run)
    assert {finding.severity for finding in found} == {"info"}
    assert selection.parse("error").failures(run, found) == []


def test_contention_between_the_two_sites_shows_that_a_heap_lock_is_one_object():
    h, one, two = two_threads()
    heap, taken, asked = h.lock(), h.site("take"), h.site("ask")
    h.hold(two, heap, 1 * MS, 3 * MS, taken)
    h.wait(one, heap, 2 * MS, 3 * MS, asked, holder=two)
    h.order(2 * MS, one, GIL, heap, 0, asked)
    h.order(2 * MS, two, heap, GIL, taken)
    assert severities(h) == ["error"]


def test_two_births_at_one_address_are_two_locks():
    h, one, two = two_threads()
    heap = h.lock()
    h.order(1, one, GIL, heap, birth=1, **PROVEN)
    h.order(2, two, heap, GIL, held_birth=1 + (1 << 16), **PROVEN)
    assert severities(h) == []


def test_no_edge_joins_across_processes():
    h = History()
    child = h.process(parent=1)
    both_orders(h, h.thread("one"), h.thread("two", child), GIL, h.lock(), **PROVEN)
    assert severities(h) == []


@pytest.mark.parametrize(
    ("outer", "company", "inner", "expected"),
    [
        ([], True, "drop", ["error"]),
        ([IMPORT], True, "drop", ["info"]),
        ([], False, "drop", ["info"]),
        ([], True, "import", ["warning"]),
        ([IMPORT], True, "import", []),
        ([], True, "lock", []),
    ],
)
def test_a_guard_matters_only_where_a_second_thread_could_reach_it(outer, company, inner, expected):
    h = History()
    one = h.thread("one")
    h.thread("other", python=company)
    guard, entered = h.lock("guard variable for f()::api", Kind.GUARD), h.site("f()", *outer)
    lock = GIL if inner == "drop" else h.lock("m")
    site = h.site(*[IMPORT] * (inner == "import"), "f()", *outer)
    h.order(2 * MS, one, guard, lock, entered, site, held_flags=Flag.HOLDS_GIL, held_since=1 * MS)
    assert severities(h) == expected


def test_a_cycle_through_a_guard_whose_stack_was_lost_is_a_warning_that_may_be_an_error():
    h, one, _ = two_threads()
    h.order(2 * MS, one, h.lock("once", Kind.ONCE), GIL, held_flags=Flag.HOLDS_GIL, held_since=MS)
    h.event(Type.THREAD_START, 0, one)
    [finding] = find_all(h.run(end=100 * MS))
    assert (finding.severity, finding.unrated) == ("warning", "a stack was lost")


def test_a_guard_whose_stack_is_missing_is_not_taken_to_be_outside_an_import():
    h, one, _ = two_threads()
    h.order(MS, one, h.lock("once", Kind.ONCE), h.lock("m"), 0, h.site(IMPORT), held_flags=Flag.HOLDS_GIL)
    assert severities(h) == []


def test_the_locks_of_importlib_and_of_the_loader_are_no_error():
    h, one, two = two_threads()
    loader = Frame("_dl_open", library="ld-linux-x86-64.so.2", owner=Owner.SYSTEM)
    for kind, frame in ((Kind.PY_LOCK, IMPORT), (Kind.MUTEX, loader)):
        a, b = h.lock(kind=kind), h.lock(kind=kind)
        h.order(1 + kind, one, a, b, h.site(frame), h.site("ask_b"), **PROVEN)
        h.order(1 + kind, two, b, a, h.site("take_b"), h.site(frame), **PROVEN)
    assert severities(h) == ["warning", "info"]


def test_a_ring_of_many_locks_is_found():
    h = History()
    forks = [h.lock(f"fork{n}") for n in range(50)]
    for n in range(50):
        h.order(n, h.thread(f"philosopher{n}"), forks[n - 1], forks[n])
    [finding] = find_all(h.run())
    assert (finding.severity, len(finding.cycle)) == ("error", 50)


def test_an_id_survives_other_addresses_threads_and_lines_but_tells_bugs_apart():
    def ids(padding, function):
        h = History()
        for n in range(padding):
            h.thread(f"pad{n}"), h.lock()
        heap = h.lock()
        h.order(1, h.thread(f"t{padding}"), GIL, heap, 0, h.site(f"ask app.py:{padding}"), **PROVEN)
        h.order(2, h.thread("u"), heap, GIL, h.site(f"{function} app.py:{padding + 1}"), **PROVEN)
        return [finding.id for finding in find_all(h.run())]

    assert ids(1, "take") == ids(7, "take") != ids(1, "other")


def test_one_bug_on_many_short_lived_locks_is_one_finding_and_is_found_fast():
    h, one, two = two_threads()
    taken, asked = h.site("take"), h.site("ask")
    for n in range(100_000):
        heap = Lock(0x100000 + 64 * n, Kind.MUTEX)
        h.order(n, one, GIL, heap, 0, asked, **PROVEN)
        if n % 50 == 0:
            h.order(n, two, heap, GIL, taken, asked, **PROVEN)
    run = h.run()
    start = time.process_time()
    [finding] = find_all(run)
    assert (finding.severity, finding.count) == ("error", 2000)
    assert time.process_time() - start < 3


@pytest.mark.parametrize(("name", "expected"), [(None, "info"), ("static_lock", "error")])
def test_a_heap_lock_that_one_thread_alone_takes_closes_no_cycle(name, expected):
    h, one, two = two_threads()
    private, shared = h.lock(name), h.lock("shared")
    h.order(1 * MS, one, GIL, private, **PROVEN)
    h.order(2 * MS, one, private, shared, **PROVEN)
    h.order(3 * MS, two, shared, GIL, **PROVEN)
    assert severities(h) == [expected]


def test_two_static_locks_of_one_name_are_numbered_and_keep_that_name():
    h, one, two = two_threads()
    both_orders(h, one, two, *(h.lock("cache::(anonymous namespace)::mutex") for _ in range(2)))
    [finding] = find_all(h.run())
    assert [edge.held for edge in finding.cycle] == ["cache::mutex #1", "cache::mutex #2"]
