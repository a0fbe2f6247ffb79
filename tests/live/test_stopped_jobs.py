"""A job that was stopped is said to have been, and nothing else gets the blame."""

import os
import signal
import time

import pytest

from tests.live.harness import launched, read_until, script, tell
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources, pytest.mark.full]

STOP_S = 6  # longer than --stall
JOB = """
    import os, threading, time
    lock, done = threading.Lock(), threading.Event()
    def work():
        while not done.is_set():
            with lock:
                sum(range(20000))
            time.sleep(0.003)
    for _ in range(2):
        threading.Thread(target=work).start()
    print(os.getpid(), flush=True)
    input()
    done.set()
"""


@pytest.mark.parametrize("stopped", ["the job", "both", "gilscope"])
def test_the_verdict_tells_of_a_stop(tmp_path, stopped):
    with launched(tmp_path, python_for("debian"), script(tmp_path, JOB), process_group=0) as recorded:
        recorder = recorded.process
        job = int(read_until(recorder.stdout, "\n"))
        whom = {"the job": job, "both": -recorder.pid, "gilscope": recorder.pid}[stopped]
        os.kill(whom, signal.SIGTSTP if stopped == "both" else signal.SIGSTOP)
        time.sleep(STOP_S)
        os.kill(whom, signal.SIGCONT)
        time.sleep(0.5)
        tell(recorder)
    verdict = recorded.json["verdict"]
    (process,) = (each for each in recorded.json["processes"] if each["python"])
    if stopped == "gilscope":
        assert (process["stopped_ns"], "stopped" in verdict["summary"]) == (0, False)
    else:
        assert process["stopped_ns"] / 1e9 == pytest.approx(STOP_S, abs=1.5)
        assert (verdict["state"], verdict["summary"][:23]) == ("limited", "The job was stopped for")
        assert recorded.findings("error") == []
