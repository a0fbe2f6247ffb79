"""What gilscope prints goes where users look for it, can be pasted back, and is true of a cut trace."""

import json
import subprocess

import pytest

import gilscope
from tests.live.harness import record, run, running, script
from tests.pythons import python_for

pytestmark = pytest.mark.live

INVERSION = """
    import threading
    a, b = threading.Lock(), threading.Lock()
    def work(first, second):
        with first, second:
            pass
    for pair in (a, b), (b, a):
        thread = threading.Thread(target=work, args=pair)
        thread.start()
        thread.join()
"""


@pytest.fixture(scope="module")
def inversion(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inversion")
    return record(folder, python_for("debian"), script(folder, INVERSION))


@pytest.fixture
def target():
    with running(python_for("debian"), "-c", "print(flush=True); input()") as process:
        process.stdout.readline()
        yield process


def test_the_report_is_on_standard_output_unless_a_command_has_that(tmp_path, target, inversion):
    done = run("record", "-p", target.pid, "--duration", 0.2, cwd=tmp_path)
    assert ("What was watched" in done.stdout, "What was watched" in done.stderr) == (True, False)
    assert ("The trace is in" in done.stdout, "The trace is in" in done.stderr) == (False, True)
    assert (inversion.stdout, "What was watched" in inversion.stderr) == ("", True)


@pytest.mark.full
def test_a_trace_on_standard_output_gets_no_report_mixed_in(tmp_path, target):
    with (tmp_path / "trace").open("wb") as file:
        done = run("record", "-p", target.pid, "--duration", 0.2, "-o", "/dev/stdout", stdout=file)
    assert (done.returncode, "What was watched" in done.stderr) == (0, True)
    assert b"What was watched" not in (tmp_path / "trace").read_bytes()
    assert gilscope.load(tmp_path / "trace").complete


def test_printed_ids_suppress_and_only_a_rule_that_matches_nothing_is_named(tmp_path, inversion):
    id = inversion.finding("lock-order-inversion")["id"]
    printed = inversion.stderr + json.dumps(inversion.json, indent=1)
    rules = [line for line in printed.splitlines() if id in line]
    assert len(rules) >= 2
    rules += [
        f"id {id}",
        f'"{id}",',
        f"FAILED gilscope::{id} - Thread-1 (work) asked...",
        f"error {id} (test_a.py::test_b[1]): It can deadlock.",
        f"2027-01-02T12:58:00Z gilscope: error {id}, saved in /t/20270102T125800Z-stall-00000000.gilscope:",
        '"work",',
        "function: `work`",
        "      work      program.py:5",  # Frames would suppress far more than a finding that is pasted whole.
    ]
    (tmp_path / "rules").write_text("\n".join(rules))
    done = run("report", inversion.path, "--json", "--suppress", "rules", "--fail-on", "error", cwd=tmp_path)
    assert (done.returncode, [each["id"] for each in json.loads(done.stdout)["suppressed"]]) == (0, [id])
    [warning] = done.stderr.splitlines()
    assert f"rules, line {len(rules)} matched no finding" in warning


@pytest.mark.full
def test_diff_calls_only_a_dump_a_dump(tmp_path, target, inversion):
    (tmp_path / "cut").write_bytes(inversion.path.read_bytes()[:600])
    run("dump", "-p", target.pid, "-o", tmp_path / "moment", stdout=subprocess.DEVNULL)
    cut, moment = (run("diff", inversion.path, name, cwd=tmp_path).stdout for name in ("cut", "moment"))
    assert ("dump" in cut, "not whole" in cut, "is a dump" in moment) == (False, True, True), cut
