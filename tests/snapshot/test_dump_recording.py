"""dump() on process trees, in namespaces, and where it can't work."""

import os
import subprocess
import sys

import pytest
from gilscope.tracer.process import procfs
from gilscope.tracer.snapshot.dump import INTERVAL_NS, dump
from gilscope.tracer.snapshot.tasks.dumping import TaskDump

from gilscope.base.errors import TargetError, UnsupportedError
from tests.pythons import build, python_for
from tests.snapshot.stuck import PROGRAMS, running, settled, target_of

WAIT = "print('ready', flush=True); input()"


def test_a_launcher_is_walked_through_to_its_pythons():
    program = f"import os; os.fork() or os.read(os.pipe()[0], 1); {WAIT}"
    environment = {"SLURM_PROCID": "9", "RANK": "3", "LOCAL_RANK": "1", "TOKEN": "hunter2"}
    command = "sh", "-c", '"$@"; :', "sh", python_for("debian"), "-c", program, "--password=hunter2"
    with running(*command, env=environment) as shell:
        recording = dump([shell.pid, shell.pid])
    launcher, parent, child = recording.processes.values()
    assert (launcher.name, launcher.python, launcher.problem) == ("sh", None, None)
    assert (parent.name, parent.rank, parent.parent, child.parent) == (
        "python3 -c",
        3,
        launcher.id,
        parent.id,
    )
    assert recording.complete
    assert len({thread.id for thread in recording.threads.values()}) == 3
    for process in (launcher, parent, child):
        first, second = (each for each in recording.snapshots if each.process == process.id)
        assert second.time - first.time >= INTERVAL_NS
    assert "hunter2" not in repr(vars(recording))


def test_a_child_that_is_not_yet_reaped_shows_how_it_ended():
    end_child = "os.waitid(os.P_PID, os.fork() or os.kill(os.getpid(), 9), os.WEXITED | os.WNOWAIT)"
    with running(python_for("debian"), "-c", f"import os; {end_child}; {WAIT}") as process:
        parent, child = dump([process.pid]).processes.values()
    assert (parent.end, child.end is not None, child.exit, child.problem) == (None, True, -9, None)


def test_a_child_that_ends_before_its_first_snapshot_has_ended(monkeypatch):
    def after_ending_the_child(targets):
        os.kill(pid := targets[-1].view.pid, 9)
        while procfs.zombie_exit(pid) is None:
            os.sched_yield()
        return TaskDump(targets)

    monkeypatch.setattr(sys.modules[dump.__module__], "TaskDump", after_ending_the_child)
    program = f"import os; os.fork() or os.read(os.pipe()[0], 1); {WAIT}"
    with running(python_for("debian"), "-c", program) as process:
        parent, child = dump([process.pid]).processes.values()
    assert (parent.end, child.end is not None, child.exit) == (None, True, -9)


def test_the_switch_interval_is_read():
    with running(python_for("debian"), "-c", f"import sys; sys.setswitchinterval(0.25); {WAIT}") as process:
        assert dump([process.pid]).processes[1].switch_interval == 250_000_000


@pytest.mark.live
def test_holders_in_another_pid_namespace_go_by_their_ids_there():
    python = python_for("debian")
    with (
        running("unshare", "--pid", "--fork", "--mount-proc", python, PROGRAMS / "stuck_threads.py") as outer,
        target_of(*procfs.descendants(outer.pid)) as target,
    ):
        view = settled(target)
    assert (view.threads["MainThread"].ns_tid, view.threads["MainThread"].tid) == (1, target.view.pid)
    assert [view.holder(name) for name in ("left", "right", "forwards")] == ["right", "left", "backwards"]


@pytest.mark.parametrize("pid", [0, -1, 1 << 23])
def test_a_missing_process_is_an_error(pid):
    with pytest.raises(TargetError, match=f"no process {pid}"):
        dump([pid])


def test_a_tree_without_python_is_an_error():
    with running("sh", "-c", "echo ready") as ended, pytest.raises(TargetError, match="has ended"):
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
        dump([ended.pid])
    with running("sh", "-c", "echo ready; cat") as shell, pytest.raises(TargetError, match="runs no Python"):
        dump([shell.pid])


@pytest.mark.live
def test_another_users_process_is_an_error():
    with running(python_for("debian"), "-c", WAIT) as process:
        program = (
            f"from gilscope.tracer.snapshot.dump import *; import os; os.setuid(65534); dump([{process.pid}])"
        )
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"no permission to read process {process.pid}" in result.stderr


@pytest.mark.parametrize("name", [build("pyenv-3.7")])
def test_an_old_python_is_refused_by_name_unless_there_is_more_to_show(name):
    with running(python_for(name), "-c", WAIT) as old, running(python_for("debian"), "-c", WAIT) as new:
        with pytest.raises(UnsupportedError, match=r"CPython 3\.7\.\d+"):
            dump([old.pid])
        refused, read = dump([old.pid, new.pid]).processes.values()
    assert ("CPython 3.7" in refused.problem, read.problem) == (True, None)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["-X", "utf8", "-Wignore", "-u", "{script}", "secret"], "python3 wait.py"),
        (["-um", "wait", "secret"], "python3 -m wait"),
        (["-mwait", "secret"], "python3 -m wait"),
        (["-Bc", "import wait # secret"], "python3 -c"),
    ],
)
def test_a_process_is_named_by_its_script_or_module_alone(tmp_path, arguments, name):
    script = tmp_path / "wait.py"
    script.write_text(WAIT)
    arguments = [argument.format(script=script) for argument in arguments]
    with running(python_for("debian"), *arguments, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as process:
        assert procfs.process_name(process.pid) == name
