"""The recorder notices hangs that make no event, and writes little for waits that are healthy."""

import pytest
from gilscope.tracefile.reader import open_trace

from tests.live.harness import functions, record, script
from tests.pythons import python_for

pytestmark = pytest.mark.live


def test_a_cycle_through_a_child_that_is_no_python_stops_the_recording(tmp_path):
    source = """
        import subprocess
        def convert():
            subprocess.Popen(["head", "-c", "1000000", "/dev/zero"], stdout=subprocess.PIPE).wait()
        convert()
    """
    flags = "--stop-on", "deadlock", "--duration", "30"
    done = record(tmp_path, python_for("debian"), script(tmp_path, source), flags=flags)
    assert "convert" in functions(done.finding("deadlock"))
    assert "because of --stop-on" in " ".join((done.stdout + done.stderr).split())


def test_an_idle_job_gets_no_snapshots(tmp_path):
    source = """
        import time
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            time.sleep(0.7)
    """
    done = record(tmp_path, python_for("debian"), script(tmp_path, source))
    assert not open_trace(done.path).snapshots
