"""Healthy programs get no error."""

import sys

import pytest

from tests.live.harness import PROGRAMS, WORKLOADS, record
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.timeout(600), pytest.mark.both_sources]


def check(recorded):
    assert (recorded.status, recorded.findings("error")) == (0, []), recorded.stderr
    # Whether a hold is long enough to warn of depends on how busy the machine is.
    timing = "gil-hog", "gil-convoy", "blocked-holding-gil"
    summaries = [each["summary"] for each in recorded.findings() if each["kind"] not in timing]
    # test_healthy_programs.py says why this warning of PyTorch's is true.
    assert [summary for summary in summaries if "getTypedStorageTypeObject" not in summary] == []


@pytest.mark.wheels
@pytest.mark.parametrize(("scenario", "module"), [("arrays", "pandas"), ("rpc", "grpc")])
def test_threaded_use_of_a_library(tmp_path, scenario, module):
    pytest.importorskip(module)
    check(record(tmp_path, sys.executable, PROGRAMS / "threaded_libraries.py", scenario))


@pytest.mark.parametrize(
    ("workload", "python"),
    [
        pytest.param("echo.py", "pyenv-3.11", marks=pytest.mark.full),
        pytest.param("train.py", "torch-2.13", marks=pytest.mark.wheels),
    ],
)
def test_a_workload(tmp_path, workload, python):
    check(record(tmp_path, python_for(python), WORKLOADS / workload))


@pytest.mark.full
@pytest.mark.parametrize("suite", ["test_queue", "test_sqlite3"])
def test_cpythons_own_tests(tmp_path, suite):
    check(record(tmp_path, python_for("pyenv-3.11"), "-m", "test", suite, cwd=tmp_path))


@pytest.mark.full
def test_the_one_error_in_test_logging_is_a_real_bug(tmp_path):
    """cases/logging_dictconfig_inversion.py makes these two locks deadlock."""
    recorded = record(tmp_path, python_for("pyenv-3.11"), "-m", "test", "test_logging", cwd=tmp_path)
    errors = [set(each["locks"]) for each in recorded.findings("error")]
    assert (recorded.status, errors) == (0, [{"logging._lock", "Handler.lock"}]), recorded.stderr
