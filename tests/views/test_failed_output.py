"""A plot or an export that fails leaves its folder exactly as it was."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest
from gilscope.analysis.views import plot
from gilscope.analysis.views.exports import FORMATS

import gilscope
from tests.views import scenes

KINDS = (*FORMATS, "png", "svg", "pdf")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return scenes.write_trace(scenes.contended(), tmp_path_factory.mktemp("trace") / "run.gilscope")


def write(trace, kind, folder):
    if kind in FORMATS:
        trace.export(kind, folder / f"out.{kind}")
    else:
        plot.save(trace._report, folder / f"out.{kind}")


@contextmanager
def unchanged(folder):
    def state():
        return {p: p.is_file() and (p.stat().st_ino, p.read_bytes()) for p in folder.rglob("*")}

    before = state()
    yield
    assert state() == before


@contextmanager
def limited(which, value):
    before = resource.getrlimit(which)
    resource.setrlimit(which, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(which, before)


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_that_fails(path, tmp_path, kind):
    trace = gilscope.load(path)
    for _ in ("with nothing there", "over an earlier file"):
        with (
            unchanged(tmp_path),
            pytest.raises(gilscope.GilscopeError, match=f"Can't write .*out.{kind}"),
            limited(resource.RLIMIT_FSIZE, 100),
        ):
            write(trace, kind, tmp_path)
        write(trace, kind, tmp_path)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("kind", [*FORMATS, "png"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_a_failure_after_the_first_intervals(path, tmp_path, kind, failure):
    trace = gilscope.load(path)
    run = trace._report.run
    replay = run.replay

    def failing(start, end):
        yield from replay(start, end)
        raise failure

    for earlier in (False, True):
        if earlier:
            run.replay = replay
            write(trace, kind, tmp_path)
        run.replay = failing
        with unchanged(tmp_path), pytest.raises(failure):
            write(trace, kind, tmp_path)


def test_an_obstacle_in_the_last_table_keeps_the_earlier_export_of_the_others(path, tmp_path):
    trace = gilscope.load(path)
    write(trace, "parquet", tmp_path)
    (last,) = tmp_path.glob("out.parquet/findings/*/*/*.parquet")
    last.unlink()
    last.mkdir()
    with unchanged(tmp_path), pytest.raises(gilscope.GilscopeError, match="is a folder"):
        write(trace, "parquet", tmp_path)


@pytest.mark.parametrize("kind", ["perfetto", "parquet"])
def test_the_command_says_so_and_exits_with_2(path, tmp_path, kind):
    command = [sys.executable, "-c", "import sys, gilscope.cli; sys.exit(gilscope.cli.main())"]
    with unchanged(tmp_path):
        done = subprocess.run(
            [*command, "export", path, "--format", kind, "-o", tmp_path / "out"],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 2
    cause, remedy = done.stderr.splitlines()
    assert "Can't write" in cause and "ulimit -f" in remedy


def test_parquet_of_more_ranks_than_there_are_descriptors(tmp_path):
    import pyarrow.parquet as pq

    trace = gilscope.load(scenes.write_trace(scenes.fleet(150), tmp_path / "run.gilscope"))
    with limited(resource.RLIMIT_NOFILE, len(os.listdir("/proc/self/fd")) + 120):  # noqa: PTH208
        write(trace, "parquet", tmp_path)
    rows = pq.read_table(tmp_path / "out.parquet" / "intervals").to_pandas()
    waits = rows[rows.state == "wait_lock"]
    assert sorted(zip(waits["rank"], waits.duration_ns // scenes.MS, strict=True)) == [
        (rank, 100 + rank) for rank in range(150)
    ]
