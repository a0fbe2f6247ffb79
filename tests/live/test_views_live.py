"""Plots, exports and the Python API on real traces. What they draw from what is in tests/views."""

import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from gilscope.analysis.views.lanes import legend

import gilscope
from tests import pythons
from tests.live.harness import GILSCOPE, PROGRAMS, TIMEOUT_S, record, running, script
from tests.views.reading import Parsed, colours, rgb, words

pytestmark = pytest.mark.live

ON_HOST = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"


def record_on_two_hosts(folder, command_for):
    """At the same time, each recorder in a UTS namespace of its own."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "--uts", "true"]).returncode:
        pytest.skip("needs UTS namespaces")
    paths = [folder / f"node{rank}.gilscope" for rank in (0, 1)]
    with ExitStack() as stack:
        recorders = [
            stack.enter_context(
                running(
                    *("unshare", "--uts", sys.executable, "-I", "-c", ON_HOST, path.stem),
                    *(GILSCOPE, "record", "-o", path, "--", *command_for(rank)),
                    stderr=subprocess.STDOUT,
                    env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
                )
            )
            for rank, path in enumerate(paths)
        ]
        for recorder in recorders:
            said = recorder.communicate(timeout=3 * TIMEOUT_S)[0]
            assert recorder.returncode == 0, said
    return paths


def assert_ranks_are_compared(trace, folder):
    report = trace.to_dict()
    ranks = {process["id"]: process["rank"] for process in report["processes"]}

    def ranks_with(kind, word):
        (found,) = (f for f in trace.findings if f.kind == kind and word in f.summary)
        return {ranks[process] for process in found.processes}

    assert ranks_with("lock-order-inversion", "cache_lock") == {0, 1}
    assert ranks_with("gil-hog", "decode_batch") == {1}
    # The hog comes first if it cost enough to be the verdict.
    sections = " ".join(trace.report().split()).replace("WARNING", "ERROR").split("ERROR ")
    said = {text.split()[0]: re.findall(r"Seen [^.]*", text) for text in sections[1:]}
    assert said["lock-order-inversion"] == ["Seen on all 2 ranks"]
    assert said["gil-hog"] == ["Seen only on rank 1, of 2 ranks"]
    drawn = "\n".join(words(trace.plot()))
    trace.export("html", folder / "job.html")
    tracks = Parsed(trace, folder / "job.pftrace").tracks.values()
    for text in (drawn, (folder / "job.html").read_text(), " ".join(t.process.process_name for t in tracks)):
        assert "rank 0 (pid" in text
        assert "rank 1 (pid" in text


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    program = pythons.python_for("debian"), PROGRAMS / "ranked.py"
    return record_on_two_hosts(tmp_path_factory.mktemp("job"), lambda rank: ("env", f"RANK={rank}", *program))


def test_equal_findings_of_two_ranks_are_merged_and_the_odd_one_is_pointed_out(nodes, tmp_path):
    assert_ranks_are_compared(gilscope.load(*nodes), tmp_path)


def test_two_hosts_are_named_and_lined_up_by_wall_clock(nodes, tmp_path):
    import pandas as pd

    both = gilscope.load(*nodes)
    assert all(f" on node{rank})" in "\n".join(words(both.plot())) for rank in (0, 1))
    both.export("parquet", tmp_path / "fleet")
    rows = pd.read_parquet(tmp_path / "fleet" / "intervals").query("thread == 'heartbeat'")
    assert set(zip(rows["host"], rows["rank"], strict=True)) == {("node0", 0), ("node1", 1)}
    assert (rows["time"] - pd.to_timedelta(rows["start_ns"])).nunique() == 1
    for path in nodes:
        alone = gilscope.load(path).intervals.query("thread == 'heartbeat'")
        assert alone["time"].min() == rows[rows["host"] == path.stem]["time"].min()


@pytest.mark.wheels
@pytest.mark.parametrize("traces", [1, 2])
def test_a_torchrun_job_reads_the_same_from_one_trace_or_from_one_for_each_rank(tmp_path, traces):
    import socket

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = pythons.python_for("torch-2.13"), "-m", "torch.distributed.run", "--master-addr=127.0.0.1"
    job = f"--master-port={port}", PROGRAMS / "ranked.py", "gloo"
    if traces == 1:
        loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        paths = [record(tmp_path, *torchrun, "--nproc-per-node=2", *job, env=loopback).path]
    else:
        paths = record_on_two_hosts(tmp_path, lambda n: (*torchrun, "--nnodes=2", f"--node-rank={n}", *job))
    assert_ranks_are_compared(gilscope.load(*paths), tmp_path)


@pytest.fixture(scope="module")
def crowd_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("crowd") / "crowd.gilscope"
    gilscope.record([pythons.python_for("debian"), PROGRAMS / "crowd.py"], output=path)
    return path


@pytest.fixture(scope="module")
def crowd(crowd_file):
    return gilscope.load(crowd_file)


def test_each_of_200_threads_has_a_lane_from_when_watching_began(crowd):
    figure = crowd.plot()
    assert {f"worker-{number}" for number in range(200)} | {"inside PyGILState_Ensure"} <= set(words(figure))
    first = min(window["from_ns"] for window in crowd.to_dict()["coverage"])
    assert figure.axes[0].get_xlim()[0] == first > 0


def test_perfetto_has_every_interval_and_the_pygilstate_spans(crowd, tmp_path):
    slices = [row for row in Parsed(crowd, tmp_path / "run.pftrace").slices if row[0]]
    rows = crowd.intervals
    assert sorted((row[2], row[3]) for row in slices) == sorted(
        zip(rows["start_ns"], rows["end_ns"], strict=True)
    )
    assert sum("PyGILState" in name and end - start >= 20e6 for _, name, start, end, *_ in slices) == 7


def test_parquet_has_the_pygilstate_spans(crowd, tmp_path):
    import pandas as pd

    crowd.export("parquet", tmp_path / "out")
    rows = pd.read_parquet(tmp_path / "out" / "intervals").query(
        "state == 'gilstate' and duration_ns >= 20e6"
    )
    assert len(rows) == rows["tid"].nunique() == 7
    assert rows["lock"].isna().all()


@pytest.mark.parametrize(
    ("command", "bar"), [("plot -o a.png", "Drawing"), ("export --format html -o a", "Exporting")]
)
def test_long_work_has_a_progress_bar_on_a_terminal_only(nodes, tmp_path, monkeypatch, capfd, command, bar):
    from gilscope import cli
    from gilscope.ui import progress

    monkeypatch.setattr(progress, "MIN_EVENTS_TO_REPLAY", 1)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.chdir(tmp_path)
    arguments = [*command.split(), *map(str, nodes)]
    assert cli.main(arguments) == 0
    assert bar not in capfd.readouterr().err
    reader, writer = pty.openpty()
    with os.fdopen(writer, "w") as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", screen)
        assert cli.main(arguments) == 0
    seen = b""
    with suppress(OSError):  # a terminal ends with EIO
        while piece := os.read(reader, 65536):
            seen += piece
    os.close(reader)
    assert re.search(rf"{bar}.*( [5-9]\d|100)%", seen.decode())


@pytest.mark.alone
def test_windows_under_an_overhead_limit_are_told_from_the_time_between(tmp_path):
    program = script(tmp_path, "import os\nprint(flush=True)\nwhile True: os.stat('.')")
    with running(pythons.python_for("debian"), program) as target:
        target.stdout.readline()
        trace = gilscope.record(pids=[target.pid], duration=2, max_overhead=10)
    figure = trace.plot()
    assert legend.UNWATCHED.label in words(figure)
    assert rgb(legend.UNWATCHED) in colours(figure)
    utilization = figure.axes[1].patches[0].get_data().values
    assert 0 < np.isnan(utilization).mean() < 1


@pytest.mark.matrix
def test_real_pauses_of_the_world_are_drawn_with_their_cause(tmp_path):
    source = """
        import gc, threading

        def tidy():
            gc.collect()

        rows, done = [[number] for number in range(500_000)], threading.Event()
        threading.Thread(target=done.wait, name="worker").start()
        tidy()
        done.set()
    """
    trace = record(tmp_path, pythons.python_for("conda-3.14t"), script(tmp_path, source)).trace
    pause = trace.intervals.query("state == 'world_stopped'").dropna(subset="place")
    start, end = pause[pause["place"].str.contains("tidy")][["start_ns", "end_ns"]].iloc[0] / 1e9
    said = words(trace.plot(start - 0.001, end))
    assert any(re.search(r"stops the world: \w*gc_collect\w*, from tidy", line) for line in said), said


def test_lost_events_are_hatched_and_counted(tmp_path):
    tiny_ring = {**os.environ, "GILSCOPE_SIZES": f'{{"events": {os.sysconf("SC_PAGESIZE")}}}'}
    command = pythons.python_for("debian"), "-c", "import os\nfor _ in range(20_000): os.stat('.')"
    trace = record(tmp_path, *command, env=tiny_ring).trace
    figure = trace.plot()
    assert "events lost" in words(figure)
    assert f"{trace.lost_events:,} events were lost." in "\n".join(words(figure))
    assert any(patch.get_hatch() == "xxx" for patch in figure.axes[0].patches)


@pytest.mark.full
@pytest.mark.alone
def test_a_backtracking_pattern_is_a_hog_and_its_fix_is_not(tmp_path):
    command = pythons.python_for("debian"), PROGRAMS / "slow_service.py"
    assert "is_valid" in record(tmp_path, *command).finding("gil-hog", "warning")["summary"]
    assert not [f for f in record(tmp_path, *command, "--fixed").findings() if "is_valid" in f["summary"]]
