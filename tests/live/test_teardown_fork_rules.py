"""Each rule of teardown, fork and blocking fires, and its twin doesn't."""

import pytest

from tests.live.harness import PROGRAMS, functions, record, threads_of
from tests.live.rules import about, rules  # noqa: F401
from tests.pythons import build, python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources(default=True)]
FORK, TEARDOWN = "fork-with-lock-held", "teardown-gil-use"


def play(folder, library, scenario, *flags, python="pyenv-3.11"):
    return record(folder, python_for(python), PROGRAMS / "fork_and_exit.py", library, scenario, flags=flags)


@pytest.fixture(scope="module", params=[build("pyenv-3.11"), build("conda-3.14")])
def forks(request, tmp_path_factory, rules, source):  # noqa: F811
    recorded = play(tmp_path_factory.mktemp("forks"), rules, "forks", python=request.param)
    assert recorded.status == 0, recorded.stderr
    return recorded


HELD_AT_FORK = {
    "needed": "error",
    "hung_a": "error",
    "ignored": "warning",
    "renewed": "info",
    "hung_b": "info",
    "replaced": "info",
}


@pytest.mark.parametrize(("lock", "severity"), HELD_AT_FORK.items())
def test_a_lock_held_at_a_fork_is_as_bad_as_what_the_child_does(forks, lock, severity):
    [finding] = [each for each in about(forks.json, lock) if each["kind"] == FORK]
    assert finding["severity"] == severity
    roles = {side["role"].split()[0]: side for side in finding["evidence"]}
    assert set(roles) == {"took", "forked", *["waits"] * (severity == "error")}
    assert roles["took"]["thread"] == "holder"
    assert all(side["stack"] for side in roles.values())


def test_signals_a_vfork_and_the_forking_threads_own_lock_are_no_finding(forks):
    assert len([each for each in forks.json["findings"] if each["kind"] == FORK]) == len(HELD_AT_FORK)


def test_a_childs_wait_is_an_error_even_if_the_hold_was_not_seen(tmp_path, rules):  # noqa: F811
    found = play(tmp_path, rules, "fork_hangs", "--level", "waits", "--stop-on", "error").findings()
    assert [(each["kind"], each["severity"]) for each in found] == [(FORK, "error")]


@pytest.mark.alone
def test_blocking_is_a_finding_only_with_the_gil_for_long_while_it_is_wanted(tmp_path, rules):  # noqa: F811
    recorded = play(tmp_path, rules, "blocks")
    finding = recorded.finding("blocked-holding-gil", "warning")
    assert finding["locks"] == ["GIL", "plain_b"]
    assert finding["count"] == 1
    assert finding["cost_ns"] > 100e6
    assert "wait_behind" in functions(finding)
    assert not [
        each for each in recorded.findings() if each is not finding and "wait_behind" in functions(each)
    ]
    waited = {each["name"] for each in recorded.json["locks"] if each["contended"]}
    assert waited >= {"plain_a", "plain_b", "plain_c", "three_a"}


def teardowns(recorded):
    return [each for each in recorded.json["findings"] if each["kind"] == TEARDOWN]


def test_a_daemon_thread_that_is_ended_with_a_lock_nobody_needs_is_info(tmp_path, rules):  # noqa: F811
    recorded = play(tmp_path, rules, "exit_plain")
    assert [(each["severity"], threads_of(each)) for each in teardowns(recorded)] == [("info", {"late"})]
    assert (recorded.status, recorded.findings("error")) == (0, [])


def test_one_that_is_ended_below_cxx_cleanup_is_an_error(tmp_path, rules):  # noqa: F811
    finding = play(tmp_path, rules, "exit_cleanup").finding(TEARDOWN)
    assert "unwinds with_cleanup" in finding["notes"][0]


def test_one_whose_lock_the_exit_needs_is_an_error_and_no_deadlock_as_well(tmp_path, rules):  # noqa: F811
    recorded = play(tmp_path, rules, "exit_needing_lock", "--stop-on", "error", "--duration", 30)
    finding = recorded.finding(TEARDOWN)
    assert (recorded.status, recorded.findings("error")) == (124, [finding])
    assert "MainThread waits for gil_a" in finding["summary"]


def test_a_joined_thread_and_a_pthread_exit_of_its_own_are_no_finding(tmp_path, rules):  # noqa: F811
    recorded = play(tmp_path, rules, "exit_joined")
    assert (recorded.status, teardowns(recorded)) == (0, [])
