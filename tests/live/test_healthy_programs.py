"""Healthy programs on real packages get no error, lose no event, and get only the warnings listed here."""

import re

import pytest

from tests.live.harness import PROGRAMS, functions, record
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.wheels, pytest.mark.timeout(900)]
HEALTHY = PROGRAMS / "healthy"
INVERSION = "lock-order-inversion"

# A kind, a pattern that the finding's summary or functions match, and why such a warning is true.
TRUE_WARNINGS = {
    "duckdb_threads": [
        (INVERSION, "DropEntry", "cases/duckdb_view_cleanup_gil.py hangs on this cycle."),
        (
            INVERSION,
            "imported a module under it",
            "DuckDB imports numpy and others in one-time initializers.",
        ),
    ],
    "fork_pool_threads": [
        ("fork-with-lock-held", "chatter", "A thread can have the queue's or the event's lock at a fork."),
    ],
    "grpc_zmq": [],
    "jax_threads": [],
    "polars_threads": [],
    "sklearn_threads": [],
    "sqlalchemy_h5py": [
        (
            INVERSION,
            "sqlite3_step",
            "cases/sqlite_udf_gil_mutex.py hangs on it. Only the pool prevents that.",
        ),
    ],
    "torch_threads": [
        (INVERSION, "getTypedStorageTypeObject", "PyTorch imports torch.storage in a one-time initializer."),
        (INVERSION, "grad_accumulator", "cases/torch_grad_accumulator_gil.py hangs on this cycle."),
        ("stall", "the import lock of torch._dynamo", "On a slow machine, that import takes over 5 s."),
    ],
}


def recorded_run(folder, name):
    python = python_for("torch-2.13" if name.startswith("torch") else "libraries")
    recorded = record(folder, python, HEALTHY / f"{name}.py")
    assert (recorded.status, recorded.stdout) == (0, "ok\n"), recorded.stderr
    assert (recorded.findings("error"), recorded.json["lost_events"]) == ([], 0), recorded.stderr
    return recorded


def unlisted(recorded, name):
    def is_listed(finding):
        text = f"{finding['summary']}\n{functions(finding)}"
        return any(
            kind == finding["kind"] and re.search(words, text) for kind, words, _ in TRUE_WARNINGS[name]
        )

    return [f"{each['kind']}: {each['summary']}" for each in recorded.findings() if not is_listed(each)]


def test_every_program_is_listed():
    assert sorted(path.stem for path in HEALTHY.glob("*.py")) == sorted(TRUE_WARNINGS)


@pytest.mark.parametrize("name", TRUE_WARNINGS)
def test_a_healthy_program_gets_only_true_warnings(tmp_path, name):
    assert unlisted(recorded_run(tmp_path, name), name) == []
