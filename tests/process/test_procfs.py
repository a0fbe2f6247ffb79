"""What procfs.py says of whole processes, on real ones."""

import os
import signal
import sys

import pytest
from gilscope.tracer.process import procfs

from gilscope.base.errors import TargetError
from tests.snapshot.stuck import running

WAIT = "print('ready', flush=True); input()"
FAMILY = """
import os
if not os.fork() and not os.fork():
    print("ready", os.getppid(), os.getpid(), sep="\\n", flush=True)
os.read(0, 1)
"""


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["-X", "utf8", "-u", "./train.py", "--token=secret"], "train.py"),
        (["-Wignore", "-um", "train", "secret"], "-m train"),
        (["-c", WAIT, "secret"], "-c"),
    ],
)
def test_a_python_is_named_by_its_script_and_never_by_other_arguments(tmp_path, arguments, name):
    (tmp_path / "train.py").write_text(WAIT)
    with running("python3", *arguments, executable=os.path.realpath(sys.executable), cwd=tmp_path) as process:
        assert procfs.process_name(process.pid) == f"python3 {name}"


@pytest.mark.parametrize(
    ("variables", "rank"),
    [({"SLURM_PROCID": "9", "RANK": "3"}, 3), ({"LOCAL_RANK": "3"}, None), ({"RANK": "3x"}, None)],
)
def test_the_rank_is_a_whole_number_in_a_known_variable(variables, rank):
    with running(sys.executable, "-c", WAIT, env=variables) as process:
        assert procfs.rank(process.pid) == rank


def test_descendants_come_parents_first():
    with running(sys.executable, "-c", FAMILY) as process:
        child, grandchild = (int(process.stdout.readline()) for _ in range(2))
        assert procfs.descendants(process.pid) == [child, grandchild]
        assert (procfs.parent(grandchild), procfs.parent(process.pid)) == (child, os.getpid())
        assert procfs.start_ticks(os.getpid()) <= procfs.start_ticks(grandchild)


def test_an_ignored_signal_is_told_from_a_handled_one():
    with running(sys.executable, "-c", f"import signal; signal.signal(15, print); {WAIT}") as process:
        assert procfs.ignores_signal(process.pid, signal.SIGPIPE)
        assert not procfs.ignores_signal(process.pid, signal.SIGTERM)


def test_a_thread_stands_for_its_process():
    program = f"import threading; threading.Thread(target=threading.Event().wait).start(); {WAIT}"
    with running(sys.executable, "-c", program) as process:
        (other,) = set(procfs.thread_ids(process.pid)) - {process.pid}
        assert procfs.check_readable(other) == process.pid


def test_a_zombie_does_not_run_and_a_reaped_process_is_not_there():
    with running(sys.executable, "-c", WAIT) as process:
        pid = process.pid
        assert procfs.is_running(pid)
        process.kill()
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert (procfs.is_running(pid), procfs.outlives_main_thread(pid)) == (False, False)
        assert procfs.parent(pid) == os.getpid()
    assert (procfs.parent(pid), procfs.start_ticks(pid), procfs.process_name(pid)) == (None, None, "")
    with pytest.raises(TargetError, match="no process"):
        procfs.check_readable(pid)
