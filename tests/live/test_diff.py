"""`gilscope diff` says what a fix has changed, and a flame graph shows where the waiting was."""

import json
from xml.etree import ElementTree

import pytest

from tests.live.harness import record, run, script
from tests.pythons import python_for

pytestmark = pytest.mark.live

# The fix takes the sleep out of the lock, and the locks in one order. It also moves every line.
PROGRAM = """{comment}
    import threading, time
    cache, log = threading.Lock(), threading.Lock()

    def serve():
        while time.monotonic() < end:
            with cache:
                time.sleep({inside})
            time.sleep({outside})

    def flush():
        with {order}:
            pass

    end = time.monotonic() + {seconds}
    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with cache, log:
        pass
    (last := threading.Thread(target=flush)).start()
    last.join()
"""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    versions = (
        {"comment": "", "inside": 0.02, "outside": 0.001, "order": "log, cache", "seconds": 0.8},
        {"comment": "\n    # fixed", "inside": 0, "outside": 0.02, "order": "cache, log", "seconds": 1.6},
    )
    folders = [tmp_path_factory.mktemp("version") for _ in versions]
    programs = (
        script(folder, PROGRAM.format(**each)) for folder, each in zip(folders, versions, strict=True)
    )
    return [record(program.parent, python_for("debian"), program) for program in programs]


def test_a_fix_shows_as_a_finding_gone_and_a_wait_that_fell(traces):
    before, after = (each.path for each in traces)
    changes = json.loads(run("diff", "--json", before, after).stdout)
    assert [each["kind"] for each in changes["findings"]["gone"] if each["severity"] != "info"] == [
        "lock-order-inversion"
    ]
    [lock] = (row for row in changes["waits"] if "cache" in row["on"])
    assert lock["place"].startswith("serve (program.py:")
    assert 1e9 < lock["before_ns_per_s"] <= 2e9  # two threads wait at any time
    assert lock["after_ns_per_s"] < lock["before_ns_per_s"] / 5
    text = run("diff", after, before).stdout
    assert text.startswith("1 finding is new."), text
    assert "serve (program.py:" in text


def test_a_trace_does_not_differ_from_itself(traces):
    changes = json.loads(run("diff", "--json", traces[0].path, traces[0].path).stdout)
    assert (changes["findings"]["gone"], changes["findings"]["new"], changes["caveats"]) == ([], [], [])
    assert {row["change_ns_per_s"] for row in changes["waits"]} == {0}


def test_a_flame_graph_has_boxes_as_wide_as_their_time(traces, tmp_path):
    assert run("export", traces[0].path, "--format", "flamegraph", "-o", tmp_path / "a.svg").returncode == 0
    boxes = [
        (box[0].text, float(box[1].get("width")))
        for box in ElementTree.parse(tmp_path / "a.svg").findall("{*}g")
    ]
    threads = traces[0].json["threads"]
    waited = sum(each[f"{kind}_wait_ns"] for each in threads for kind in ("gil", "lock", "other"))
    [lock] = (each for each in traces[0].json["locks"] if each["name"].endswith("cache"))
    width = sum(width for name, width in boxes if name.startswith(f"waits for {lock['name']}"))
    assert width / 1176 == pytest.approx(lock["wait_ns"] / waited, abs=0.01)
    assert any(name.startswith(f"holds {lock['name']}") for name, _ in boxes)


def test_a_notebook_shows_the_verdict_the_plot_and_tables(traces):
    trace = traces[0].trace
    shown = trace._repr_html_()
    assert all(part in shown for part in ("error lock-order-inversion", "data:image/png;base64,"))
    assert shown.index(trace.verdict.summary[:20]) < shown.index("<img")
    assert "<table" in trace.waits._repr_html_()
