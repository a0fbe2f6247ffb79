import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from gilscope.tracefile.levels import Level

import gilscope
from tests.analysis.history import MS, History
from tests.views import scenes

DOCS = (Path(__file__).parents[2] / "docs" / "python-api.md").read_text()


@pytest.fixture
def trace(tmp_path):
    return gilscope.load(scenes.write_trace(scenes.contended(), tmp_path / "run.gilscope"))


def test_no_module_hides_a_public_name():
    assert all(callable(getattr(gilscope, name)) for name in gilscope.__all__)
    # Importing a submodule binds its name in the package, over a function of that name.
    assert not {module.name for module in pkgutil.iter_modules(gilscope.__path__)} & set(gilscope.__all__)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("gilscope", "numpy rich"),
        ("gilscope.load(sys.argv[1]).report()", "pandas matplotlib gilscope.tracer"),
    ],
)
def test_heavy_modules_are_imported_only_when_needed(trace, tmp_path, code, absent):
    script = f"import sys, gilscope; {code}; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-I", "-c", script, tmp_path / "run.gilscope"], text=True
    )
    assert not set(absent.split()) & set(loaded.split())


def test_the_documented_example_runs(trace, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", DOCS, re.S).group(1), {})
    printed = capsys.readouterr().out
    assert all(
        part in printed for part in ("error lock-order-inversion", "worker waited 201 ms", "parse_all")
    )
    assert (tmp_path / "longest.png").read_bytes().startswith(b"\x89PNG")


def test_the_tables_agree_with_each_other(trace):
    waits = trace.intervals[trace.intervals["state"].isin(["wait_gil", "wait_lock"])]
    expected = {"GIL": 201 * MS, "cache_mutex": 200 * MS}
    assert waits.groupby("lock", observed=True)["duration_ns"].sum().to_dict() == expected
    assert trace.blame.groupby("lock")["wait_ns"].sum().to_dict() == expected
    assert trace.locks.set_index("lock")["wait_ns"][list(expected)].to_dict() == expected
    assert trace.threads["gil_acquisitions"].tolist() == [2, 3, 0]
    assert trace.intervals["start_ns"].is_monotonic_increasing
    assert [finding["id"] for finding in trace.to_dict()["findings"]] == [f.id for f in trace.findings]


def test_what_was_not_measured_is_null_and_empty_tables_keep_their_columns(trace, tmp_path):
    h = History(level=Level.WAITS)
    h.thread("MainThread")
    quiet = gilscope.load(scenes.write_trace(h, tmp_path / "quiet.gilscope"))
    assert quiet.threads["gil_hold_ns"].isna().all()
    for table in ("intervals", "blame"):
        assert getattr(quiet, table).empty
        assert list(getattr(quiet, table).columns) == list(getattr(trace, table).columns)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gilscope.load(), "No trace"),
        (lambda: gilscope.load(__file__), "not a gilscope trace"),
        (lambda: gilscope.record(), "either a command or pids"),
        (lambda: gilscope.record("python app.py"), "list of words"),
        (lambda: gilscope.record(["python"], level="all"), "waits, gil or locks"),
    ],
)
def test_a_bad_call_gets_a_clear_error(call, message):
    with pytest.raises(gilscope.GilscopeError, match=message):
        call()


@pytest.mark.live
def test_record_gives_a_trace_that_outlives_its_file(hog):
    trace = gilscope.record(pids=[hog.pid], duration=1, max_overhead=0)
    worst = trace.blame.iloc[0]
    assert (worst["holder"], worst["waiter"]) == ("hog", "ticker")
    assert "crunch" in worst["holder_stack"]
    assert {"hog", "ticker"} <= set(trace.intervals["thread"])


@pytest.mark.live
def test_dump_names_the_threads(hog):
    assert set(gilscope.dump(hog.pid).threads["thread"]) == {"MainThread", "hog", "ticker"}


def test_a_trace_that_is_named_twice_counts_once(tmp_path):
    path = scenes.write_trace(scenes.contended(), tmp_path / "run.gilscope")
    (tmp_path / "link").symlink_to(path)
    assert gilscope.load(path, tmp_path / "link").to_dict() == gilscope.load(path).to_dict()
