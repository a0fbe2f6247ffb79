"""A dump needs no root."""

import json
import time

import pytest

from tests.live.harness import CASES, GILSCOPE
from tests.live.hung_jobs import started
from tests.live.test_privileges import CALLER, as_user, finished
from tests.machine import SLOWDOWN
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.timeout(300)]


def test_a_user_can_dump_a_hang_between_their_own_processes():
    """Without CAP_SYS_PTRACE. Both sides may read any file, since the checkout may be private."""
    user = as_user(CALLER, ["dac_read_search"])
    with started(*user, python_for("debian"), CASES / "mp_join_before_get.py") as process:
        time.sleep(1 * SLOWDOWN)
        done = finished(*user, GILSCOPE, "dump", "--json", "-p", process.pid)
    if "ptrace_scope" in done.stderr:
        pytest.skip("Yama lets nobody but root read a process that is not its own child")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [each["kind"] for each in report["findings"]] == ["deadlock"], report["verdict"]
    assert "pipe" in report["verdict"]["summary"]
