"""gilscope around pytest in CI: --fail-on, --stop-on and --suppress."""

import json
import os
import sys

import pytest

from tests.live.harness import record, run, script
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]

SUITE = """
    import threading

    ledger, account = threading.Lock(), threading.Lock()

    def deposit(pause):
        with ledger:
            pause()
            with account:
                pass

    def audit(pause):
        with account:
            pause()
            with ledger:
                pass

    def start(job, pause=int):
        thread = threading.Thread(target=job, args=[pause])
        thread.start()
        return thread

    def test_safe():
        start(deposit).join()

    def test_broken():
        assert start(deposit).join()

    def test_inverted():
        start(deposit).join()
        start(audit).join()

    def test_hung():
        barrier = threading.Barrier(2)
        start(deposit, barrier.wait)
        start(audit, barrier.wait).join()
"""


def record_test(folder, test, *flags):
    script(folder, SUITE, "test_bank.py")
    command = sys.executable, "-m", "pytest", "-q", "--assert=plain", f"test_bank.py::{test}"
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return record(folder, *command, flags=flags, cwd=folder, env=env)


@pytest.fixture(scope="module")
def inverted(tmp_path_factory, source):
    return record_test(tmp_path_factory.mktemp("ci"), "test_inverted", "--fail-on", "error")


def test_an_inversion_fails_a_suite_that_passed(inverted):
    assert "1 passed" in inverted.stdout
    assert inverted.status == 1
    assert f"--fail-on: error {inverted.finding('lock-order-inversion')['id']}" in inverted.stderr


def test_a_clean_suite_passes(tmp_path):
    assert record_test(tmp_path, "test_safe", "--fail-on", "error", "--stop-on", "deadlock").status == 0


def test_a_failing_suite_keeps_its_status(tmp_path):
    recorded = record_test(tmp_path, "test_broken", "--fail-on", "error")
    assert (recorded.status, "--fail-on:" in recorded.stderr) == (1, False)


def test_a_suite_that_hangs_is_ended_and_fails(tmp_path):
    recorded = record_test(tmp_path, "test_hung", "--fail-on", "error", "--stop-on", "deadlock")
    assert recorded.status == 1
    assert sorted(recorded.finding("deadlock")["locks"]) == ["test_bank.account", "test_bank.ledger"]


def test_an_id_from_one_run_suppresses_the_finding_in_the_next(tmp_path, inverted):
    known = inverted.finding("lock-order-inversion")["id"]
    rules = script(tmp_path, f"{known}  # reported upstream\n", "known.txt")
    recorded = record_test(tmp_path, "test_inverted", "--fail-on", "error", "--suppress", rules)
    assert recorded.status == 0
    assert f"1 finding suppressed: {known}" in recorded.stderr


@pytest.mark.parametrize(
    ("rule", "status"), [("function:aud*", 0), ("library:*_bank.py", 0), ("withdraw", 1)]
)
def test_a_glob_suppresses_only_what_it_matches(tmp_path, inverted, rule, status):
    rules = script(tmp_path, rule, "known.txt")
    done = run("report", inverted.path, "--json", "--fail-on", "lock-order-inversion", "--suppress", rules)
    kinds = [each["kind"] for each in json.loads(done.stdout)["suppressed"]]
    assert (done.returncode, "lock-order-inversion" in kinds) == (status, not status)


def test_a_trace_that_was_cut_short_fails_closed(tmp_path, inverted):
    cut = tmp_path / "cut.gilscope"
    cut.write_bytes(inverted.path.read_bytes()[:-20])
    done = run("report", cut, "--fail-on", "crash")
    assert (done.returncode, "incomplete" in done.stderr) == (1, True)


@pytest.mark.matrix
def test_a_child_that_cannot_be_probed_fails_closed(tmp_path):
    source = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    child = python_for("pyenv-3.7"), "-c", "import time; time.sleep(2)"
    recorded = record(tmp_path, python_for("debian"), "-c", source, *child, flags=("--fail-on", "error"))
    assert (recorded.status, "was not probed" in recorded.stderr) == (1, True)
