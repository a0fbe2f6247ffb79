"""`with gilscope.tracing():` records one block of the process that runs it, and no more."""

import json
import signal
import subprocess
import sys

import pytest

import gilscope
from tests.live.harness import GILSCOPE, read_until, running, script, wait_until
from tests.live.users import NOBODY, as_user, finished

pytestmark = pytest.mark.live

# It prints what each of three blocks found. Only the second has both orders.
BLOCKS = """
    import json, queue, sys, threading, time
    import gilscope

    a, b, never = threading.Lock(), threading.Lock(), queue.Queue()

    def nested(first, second):
        with first, second:
            pass

    def in_thread(*locks):
        thread = threading.Thread(target=nested, args=locks)
        thread.start()
        thread.join()

    def serve():
        while True:
            never.get()

    def block(*orders, output=None):
        with gilscope.label("outer"), gilscope.tracing(output) as run:
            began = time.monotonic_ns()
            with gilscope.label("load"):
                for locks in orders:
                    in_thread(*locks)
                time.sleep(0.2)
            took = time.monotonic_ns() - began
        trace = run.trace
        labels = sorted({side.label for each in trace.findings for side in each.evidence})
        [server] = trace.threads.query("thread == 'server'").itertuples()
        print(json.dumps({
            "findings": [[each.kind, labels] for each in trace.findings if each.severity != "info"],
            "spans": list(trace.labels.label),
            "length": (server.end_ns - server.start_ns) / took,
            "idle": server.idle_ns / took,
            "state": trace.verdict.state,
        }), flush=True)

    threading.Thread(target=serve, name="server", daemon=True).start()
    time.sleep(0.5)
    in_thread(b, a)
    block((a, b))
    block((a, b), (b, a), output="kept.gilscope")
    block()
"""


@pytest.mark.parametrize(
    "before",
    [
        pytest.param((), id="root"),
        pytest.param((*as_user(NOBODY), GILSCOPE, "record", "--keep-last", 600, "--"), id="no privileges"),
    ],
)
def test_each_block_has_only_what_happened_in_it(folder, before):
    done = finished(*before, sys.executable, script(folder, BLOCKS), cwd=folder)
    assert done.returncode == 0, done.stderr
    blocks = list(map(json.loads, done.stdout.splitlines()))
    assert [each["findings"] for each in blocks] == [[], [["lock-order-inversion", ["load"]]], []]
    for each in blocks:
        assert (each["spans"], each["state"]) == (["outer", "load"], "healthy")
        assert (each["length"], each["idle"]) == (pytest.approx(1, abs=0.1), pytest.approx(1, abs=0.1))
    assert gilscope.load(folder / "kept.gilscope").complete


def test_without_privileges_the_error_says_how_to_start_python(folder):
    source = "import gilscope\nwith gilscope.tracing('x.gilscope'): print('ran')"
    done = finished(*as_user(NOBODY), sys.executable, "-c", source, cwd=folder)
    assert (done.stdout, list(folder.iterdir())) == ("", [])
    assert f"gilscope record --engine preload --keep-last 600 -- {sys.executable}" in done.stderr


@pytest.mark.full
def test_an_exception_passes_through_and_an_earlier_file_is_kept(tmp_path):
    with pytest.raises(KeyError), gilscope.tracing(tmp_path / "a.gilscope") as run:
        raise KeyError
    assert run.trace.complete
    with (
        pytest.raises(gilscope.GilscopeError, match="already exists"),
        gilscope.tracing(tmp_path / "a.gilscope"),
    ):
        pytest.fail("the block ran")


@pytest.mark.full
def test_a_block_that_hangs_prints_its_deadlock_and_leaves_its_trace(tmp_path):
    source = """
        import gilscope, threading
        lock = threading.Lock()
        with gilscope.tracing("a.gilscope"), lock, lock:
            pass
    """
    with running(sys.executable, script(tmp_path, source), stderr=subprocess.PIPE, cwd=tmp_path) as process:
        read_until(process.stderr, "which it holds itself")
        process.send_signal(signal.SIGKILL)
        process.wait()
        wait_until(lambda: gilscope.load(tmp_path / "a.gilscope").complete)
    assert gilscope.load(tmp_path / "a.gilscope").verdict.state == "hung"


@pytest.mark.full
def test_in_jupyter_a_cell_shows_the_verdict_and_the_plot_and_nothing_else(tmp_path):
    import nbclient
    import nbformat

    block = "import gilscope, time\nwith gilscope.tracing() as run:\n    time.sleep(0.3)\nrun.trace"
    cells = [*map(nbformat.v4.new_code_cell, [block, "run.trace.threads", "print(run.trace.report())"])]
    notebook = nbformat.v4.new_notebook(cells=cells)
    client = nbclient.NotebookClient(notebook, timeout=60, resources={"metadata": {"path": tmp_path}})
    [trace], [table], [report] = (cell.outputs for cell in client.execute().cells)
    assert all(part in trace.data["text/html"] for part in ("No hang or stall was seen", "<img"))
    assert all(part in table.data["text/html"] for part in ("<table", "MainThread"))
    assert "What was watched" in report.text
