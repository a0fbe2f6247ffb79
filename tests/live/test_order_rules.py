"""Each rule of lock order fires, and its twin doesn't. One recording of lock_orders.py holds them all."""

import re

import pytest

from tests.live.harness import PROGRAMS, functions, record
from tests.live.rules import about, rules, verdicts  # noqa: F401
from tests.pythons import build, python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources(default=True)]
KIND = "lock-order-inversion"

# A part of the lock's name, the severity, and a part of the reason.
FIRE = [
    ("plain_a", "error", ""),
    ("three_a", "error", ""),
    ("holding_a", "error", ""),  # a lock that a try or a timed acquire got is held
    ("ungated_a", "error", ""),
    ("dropped_a", "error", ""),  # only one side kept the GIL
    ("rewaited_a", "error", ""),  # a condition wait takes its mutex back under the other lock
    ("written_a", "error", ""),
    ("gil_a", "error", "One thread took both orders"),
    ("guard_drops", "error", ""),
    ("once_drops", "error", ""),
    ("lock_both$", "error", ""),  # its birth was seen
    ("lock_both_often", "error", "again and again"),
    ("contended", "error", ""),
    ("lock_orders.ledger", "error", ""),
    ("guard_that_imports", "warning", ""),
    ("^gated_a", "info", "one further lock"),
    ("kept_a", "info", "held the GIL from its first lock"),
    ("alone_a", "info", "Only one thread"),
    ("lock_privately", "info", "Only one thread ever took"),
    ("lock_both_once", "info", "Nothing shows"),
    *(
        (f"{how}_{when}", "info", "outside an import")
        for how in ("guard", "once")
        for when in ("early", "imported")
    ),
]
SILENT = [
    "ordered_a",
    "tried_a",
    "timed_a",
    "recursive_a",
    "^waited_a",
    "^read_a",
    "gil_b",  # taken with the GIL, which is never asked for under it
    "gil_c",  # the other way round
    "guard_keeps",
    "once_keeps",
    "lock_both_anew",  # new objects at the old addresses
    "lock_orders.outer",  # the GIL is asked for under a Lock, which lets go of it while it blocks
    "lock_orders.table",  # against a Lock that another thread releases
    "lock_orders.polling",
]


@pytest.fixture(
    scope="module",
    params=map(
        build, ["debian", "pyenv-3.11", "conda-3.14", "pyenv-3.8", "debian-13", "debian-sid", "bolt-3.13"]
    ),
)
def recorded(request, tmp_path_factory, rules, source):  # noqa: F811
    command = python_for(request.param), PROGRAMS / "lock_orders.py", rules
    recorded = record(tmp_path_factory.mktemp("orders"), *command, flags=["--throws"])
    assert (recorded.status, recorded.stdout, recorded.json["lost_events"]) == (0, "finished\n", 0)
    return recorded


def matching(recorded, pattern):
    found = recorded.json["findings"]
    return [
        each for each in found if each["kind"] == KIND and any(re.search(pattern, n) for n in each["locks"])
    ]


@pytest.mark.core
@pytest.mark.parametrize(("lock", "severity", "reason"), FIRE)
def test_a_cycle_is_one_finding_as_bad_as_its_evidence(recorded, lock, severity, reason):
    [finding] = matching(recorded, lock)
    assert finding["severity"] == severity
    assert reason in " ".join(finding["notes"])
    assert all(side["stack"] for side in finding["evidence"])


@pytest.mark.core
@pytest.mark.parametrize("lock", SILENT)
def test_a_safe_twin_is_seen_and_is_no_finding(recorded, lock):
    assert [each for each in recorded.json["locks"] if re.search(lock, each["name"]) and each["acquisitions"]]
    assert matching(recorded, lock) == []


def test_nothing_else_is_an_inversion_above_info(recorded):
    found = [each for each in recorded.findings() if each["kind"] == KIND]
    assert len(found) == sum(severity != "info" for _, severity, _ in FIRE)


def test_python_locks_go_by_their_variables(recorded):
    [finding] = about(recorded.json, "ledger")
    assert finding["locks"] == ["lock_orders.ledger", "lock_orders.account.lock"]
    assert {"deposit", "audit"} <= set(functions(finding).split())


def test_threads_of_one_name_are_told_apart_and_one_thread_is_named_once(recorded):
    assert len(set(re.findall(r"run_plan \(tid \d+\)", matching(recorded, "plain_a")[0]["summary"]))) == 2
    assert matching(recorded, "alone_a")[0]["summary"] == (
        "run_plan asked for alone_b while holding alone_a, and also for alone_a while holding alone_b."
    )


@pytest.mark.alone
def test_waiting_to_be_signalled_is_not_contention(recorded, source):
    # From 3.14, a native thread inherits the name of the one that started it.
    [thread] = [t for t in recorded.json["threads"] if t["name"] == "wait_idly" and t["gil_acquisitions"]]
    assert thread["lock_wait_ns"] < 40e6
    if source == "preload":  # which misses sleeps, so it has no total to give
        assert thread["other_wait_ns"] is None
        return
    assert thread["other_wait_ns"] > 350e6  # ten waits of 50 ms, of which only the bare event may be for work
    assert thread["other_wait_ns"] + thread["idle_ns"] > 450e6


def test_a_hand_made_lock_is_a_wait_that_was_not_checked_for_order(recorded):
    [futex] = [each for each in recorded.json["locks"] if each["name"] == "futex in sleep_on_futex"]
    assert futex["contended"] == 1
    assert futex["wait_ns"] >= 49e6
    assert "not checked for order" in " ".join(recorded.stderr.split())


@pytest.mark.core
def test_each_throw_site_has_its_type_count_locks_and_stack(recorded):
    throws = recorded.json["throws"]
    assert [(each["type"], each["count"], each["holds_gil"], each["locks"]) for each in throws] == [
        ("std::runtime_error", 7, False, ["thrown_a"]),
        ("std::out_of_range", 3, True, []),
    ]
    for each in throws:
        assert {"fail", "fail_and_catch", "throw"} <= {frame["function"] for frame in each["stack"]}


def test_holds_end_where_an_exception_or_pthread_exit_unwinds_them(recorded):
    locks = {each["name"]: each for each in recorded.json["locks"]}
    assert (locks["thrown_a"]["acquisitions"], locks["thrown_b"]["acquisitions"]) == (7, 1)
    assert verdicts(recorded.json, "thrown_") == []
    assert (
        locks["thrown_a"]["hold_ns"] + locks["thrown_b"]["hold_ns"] < 190e6
    )  # the thread then sleeps for 200 ms
