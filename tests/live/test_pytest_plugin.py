"""`pytest --gilscope`, run by a user without privileges on the tests of programs/suite.py."""

import os
import re
import shutil
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import gilscope
from tests.live.harness import PROGRAMS
from tests.live.users import NOBODY, as_user, finished
from tests.machine import SLOWDOWN

pytestmark = pytest.mark.live

PYTEST = Path(sys.executable).with_name("pytest")
UNPRIVILEGED = *as_user(NOBODY), PYTEST
XDIST = "-p", "xdist.plugin", "-n", 2, "--dist", "loadgroup"
FULL = pytest.mark.full


def run_suite(folder, chosen, *flags, before=UNPRIVILEGED):
    """Returns the finished pytest, and the failures in its JUnit XML by name."""
    shutil.copy(PROGRAMS / "suite.py", folder / "test_suite.py")
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = xdist_group\n")
    own = "-p", "gilscope.pytest_plugin", "--gilscope", "--junitxml", "out/junit.xml", "-k", chosen
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TMPDIR": str(folder)}
    done = finished(*before, *own, *flags, cwd=folder, env=env)
    assert "Traceback" not in done.stderr + done.stdout.replace("Traceback (most", ""), done.stderr
    junit = folder / "out/junit.xml"
    cases = ElementTree.parse(junit).iter("testcase") if junit.exists() else ()
    return done, {case.get("name"): case.findtext("failure") for case in cases if case.findtext("failure")}


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        pytest.param((), {}, id="plain"),
        pytest.param(XDIST, {}, id="xdist", marks=FULL),
        pytest.param((), {"before": (sys.executable, "-m", "pytest")}, id="root", marks=FULL),
        pytest.param(
            (),
            {
                "before": (
                    sys.executable,
                    "-c",
                    "import pytest, sys; print('gave', int(s := pytest.main(sys.argv[1:]))); exit(s)",
                )
            },
            id="main",
            marks=FULL,
        ),
    ],
)
def test_an_inversion_names_both_tests_and_fails_the_run(folder, flags, options):
    done, failures = run_suite(folder, "order or plain", "--gilscope-output", "t.gilscope", *flags, **options)
    [(name, text)] = failures.items()
    assert (done.returncode, "1 failed, 3 passed" in done.stdout) == (1, True), done.stdout + done.stderr
    assert f"FAILED gilscope::{name}" in done.stdout
    [finding] = (each for each in gilscope.load(folder / "t.gilscope").findings if each.id == name)
    labels = {side.label.removesuffix("@locks") for side in finding.evidence}
    assert labels == {f"test_suite.py::test_order[{work}]" for work in ("flush", "fill")}
    assert all(f"during {label}" in " ".join(text.split()) for label in labels)


@FULL
def test_what_fails_the_run_can_be_chosen_and_a_passing_run_leaves_nothing(folder):
    done, failures = run_suite(folder, "order", "--gilscope-fail-on", "deadlock")
    assert (done.returncode, failures, list(folder.glob("gilscope-*"))) == (0, {}, []), done.stdout
    (folder / "known").write_text(re.search(r"lock-order-inversion-\w+", done.stdout)[0])
    done, failures = run_suite(folder, "order", "--gilscope-suppress", "known")
    assert (done.returncode, failures, "1 finding suppressed" in done.stdout) == (0, {}, True), done.stdout
    done, _ = run_suite(folder, "order", "--gilscope-fail-on", "deadlok")
    assert (done.returncode, "Did you mean deadlock?" in done.stderr) == (4, True)


@pytest.mark.parametrize(
    ("hang", "flags", "failed", "words"),
    [
        ("in_pool", (), "test_hangs_in_pool", "holds"),
        pytest.param("in_pool", XDIST, "test_hangs_in_pool", "holds", marks=FULL),
        pytest.param("with_the_gil", (), "deadlock-", "during test_suite.py::test_hangs_with", marks=FULL),
        pytest.param("with_the_gil", XDIST, "deadlock-", "during test_suite.py::test_hangs_with", marks=FULL),
        pytest.param("in_child", (), "deadlock-", "during test_suite.py::test_hangs_in_child", marks=FULL),
    ],
)
def test_a_deadlocked_test_ends_soon_with_its_cycle(folder, hang, flags, failed, words):
    began = time.monotonic()
    done, failures = run_suite(folder, f"plain or {hang} or last", *flags)
    assert (done.returncode, time.monotonic() - began < 30 * SLOWDOWN) == (1, True), done.stdout
    [text] = (text for name, text in failures.items() if name.startswith(failed))
    assert "ERROR deadlock" in text
    assert words in " ".join(text.split())
    assert "ERROR deadlock" in done.stdout


def test_without_the_flag_nothing_more_is_imported(folder):
    (folder / "test_it.py").write_text(
        "import sys\n"
        "def test(): assert {m for m in sys.modules if 'gilscope.' in m} == {'gilscope.pytest_plugin'}"
    )
    done = finished(PYTEST, "-p", "no:hypothesispytest", "-p", "no:cacheprovider", cwd=folder)
    assert done.returncode == 0, done.stdout
