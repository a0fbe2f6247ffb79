import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from gilscope.analysis.views.exports import export, tables
from gilscope.analysis.views.html.timeline_data import MAX_LOCK_NAMES, timeline_data

from gilscope import GilscopeError
from tests.analysis.history import MS, History
from tests.views import scenes
from tests.views.reading import Parsed

DOCS = (Path(__file__).parents[2] / "docs" / "exports.md").read_text()


def test_perfetto_has_each_wait_with_a_flow_from_its_holder(tmp_path):
    parsed = Parsed(scenes.report_of(scenes.contended()), tmp_path / "run.pftrace")
    flows = {event.flow_ids[0]: thread for thread, _, _, event in parsed.instants if event.flow_ids}
    waits = [
        (flows[event.terminating_flow_ids[0]], thread, name, start, end, notes["stack"])
        for thread, name, start, end, notes, event in parsed.slices
        if event.terminating_flow_ids
    ]
    assert sorted(waits) == [
        (
            "MainThread",
            "worker",
            "waits for cache_mutex",
            600 * MS,
            800 * MS,
            "Cache::clear (libmade.so)\nevict (app.py:35)",
        ),
        ("MainThread", "worker", "waits for the GIL", 200 * MS, 401 * MS, "serve (app.py:21)"),
    ]
    assert {"finalization", "1 lock-order-inversion"} <= {name for _, name, _, _ in parsed.instants}


def test_perfetto_reuses_its_tracks_when_a_thread_holds_many_locks_at_once(tmp_path):
    h = History()
    thread, locks = h.thread("hoarder"), [h.lock(f"lock_{number}") for number in range(40)]
    holds = [(n, (turn + n) * MS, (turn + 100 + n) * MS) for turn in (1, 500) for n in range(40)]
    for number, start, end in holds:
        h.hold(thread, locks[number], start, end)
    parsed = Parsed(scenes.report_of(h), tmp_path / "run.pftrace")
    slices = [each for each in parsed.slices if each[1].startswith("holds lock_")]
    assert sorted(each[1:4] for each in slices) == sorted((f"holds lock_{n}", *times) for n, *times in holds)
    assert len({event.track_uuid for *_, event in slices}) == 40


def test_perfetto_keeps_overlapping_holds_and_equal_pids_apart(tmp_path):
    histories = [History(host=host) for host in ("a", "b")]
    for h in histories:
        thread = h.thread(scenes.ODD_NAME)
        h.hold(thread, h.lock("first"), 10 * MS, 30 * MS)
        h.hold(thread, h.lock("second"), 20 * MS, 40 * MS)
    parsed = Parsed(scenes.report_of(*histories), tmp_path / "run.pftrace")
    holds = Counter(row[1:4] for row in parsed.slices if row[1].startswith("holds"))
    assert holds == {("holds first", 10 * MS, 30 * MS): 2, ("holds second", 20 * MS, 40 * MS): 2}
    threads = [track.thread for track in parsed.tracks.values() if track.HasField("thread")]
    assert len({thread.pid for thread in threads}) == len({thread.tid for thread in threads}) == 2


def test_perfetto_shows_lost_events(tmp_path):
    parsed = Parsed(scenes.report_of(scenes.patchy()), tmp_path / "run.pftrace")
    assert ("7 events lost", 600 * MS, 700 * MS) in [row[1:4] for row in parsed.slices]


def folded(report, path):
    export(report, "folded", path)
    return {
        stack: int(ns) for stack, _, ns in (line.rpartition(" ") for line in path.read_text().splitlines())
    }


def test_folded_stacks_give_the_same_time_to_waiters_and_to_holders(tmp_path):
    assert folded(scenes.report_of(scenes.contended()), tmp_path / "run.folded") == {
        "wait;GIL;worker;serve (app.py:21)": 201 * MS,
        "wait;cache_mutex;worker;evict (app.py:35);Cache::clear": 200 * MS,
        "blame;GIL;MainThread;main (app.py:40);parse_all (parse.py:12)": 200 * MS,
        "blame;GIL;[hand-off]": 1 * MS,
        "blame;cache_mutex;MainThread;refresh (app.py:30);Cache::fill": 200 * MS,
    }


def test_a_name_adds_no_frame_or_line_to_folded_stacks(tmp_path):
    stacks = folded(scenes.report_of(scenes.contended(scenes.ODD_NAME)), tmp_path / "run.folded")
    assert [stack.count(";") for stack in stacks if stack.startswith("wait")] == [3, 4]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Three exports in one folder, of which one is made twice."""
    folder = tmp_path_factory.mktemp("parquet")
    quiet = History(host="a/b c")
    quiet.thread("MainThread")
    slow = scenes.contended(scenes.ODD_NAME, host="node1", rank=1)
    slow.wait(3, scenes.GIL, 910 * MS, 950 * MS)
    for history in (scenes.contended(host="node0", rank=0), slow, quiet, slow):
        export(scenes.report_of(history), "parquet", folder / "fleet")
    return folder


def documented(language):
    return re.search(rf"## A fleet.*?```{language}\n(.*?)```", DOCS, re.S).group(1)


EXPECTED = [("node1", 1, 0.241), ("node0", 0, 0.201), ("a/b c", -1, 0.0)]


def test_the_documented_query_runs_on_duckdb(fleet, monkeypatch):
    import duckdb

    monkeypatch.chdir(fleet)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        assert database.sql(documented("sql")).fetchall() == EXPECTED


@pytest.mark.full
def test_the_documented_query_runs_on_a_dask_cluster(fleet, monkeypatch):
    from distributed import Client, LocalCluster

    monkeypatch.chdir(fleet)
    nowhere = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    cluster = LocalCluster(n_workers=2, processes=False, protocol="tcp", host="127.0.0.1", **nowhere)
    with cluster, Client(cluster):
        exec(documented("python"), names := {})
    assert [(*key, seconds) for key, seconds in names["gil_wait_s"].items()] == EXPECTED


@pytest.mark.parametrize("table", tables.COLUMNS)
def test_every_parquet_column_is_documented(fleet, table):
    import pyarrow.parquet as pq

    common = re.search(r"## Parquet\n(.*?)\n###", DOCS, re.S).group(1)
    own = re.search(rf"### {table}\n(.*?)\n##", DOCS, re.S).group(1)
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", common + own, re.M)))
    assert sorted(pq.read_table(fleet / "fleet" / table).column_names) == sorted(listed)


def test_parquet_intervals_name_the_holder_and_the_wall_time(fleet):
    import pandas as pd

    rows = pd.read_parquet(fleet / "fleet" / "intervals").query("state == 'wait_lock' and host == 'node0'")
    (row,) = rows.itertuples()
    assert (row.thread, row.lock, row.holder, row.duration_ns) == (
        "worker",
        "cache_mutex",
        "MainThread",
        200 * MS,
    )
    assert row.time == pd.Timestamp("2023-11-14 22:13:20.6Z")


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(GilscopeError, match="pip install pyarrow"):
        export(scenes.report_of(scenes.contended()), "parquet", tmp_path / "out")


@pytest.mark.parametrize("format", ["html", "perfetto", "folded", "parquet", "csv"])
def test_an_export_never_replaces_a_trace(tmp_path, format):
    path = scenes.write_trace(scenes.contended(), tmp_path / "run.out")
    before = path.read_bytes()
    message = {"csv": "Choose one of html", "parquet": "Not a directory"}.get(format, "is a trace")
    with pytest.raises(GilscopeError, match=message):
        export(scenes.report_of(scenes.contended()), format, path)
    assert path.read_bytes() == before


def test_the_page_says_when_it_leaves_out_the_names_of_locks():
    h = History()
    thread = h.thread("MainThread")
    for number in range(MAX_LOCK_NAMES + 1):
        h.wait(thread, h.lock(f"lock_{number}"), number * MS, number * MS + 1000 + number)
    data, notes = timeline_data(h.run(), [])
    assert len(data["locks"]) == MAX_LOCK_NAMES
    assert "lock_0" not in data["locks"].values()  # its wait is the shortest
    assert any("10,000 of 10,001 locks" in note for note in notes)
