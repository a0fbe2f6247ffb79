"""A target's CPU limit and throttling are read, whichever cgroup namespace gilscope is in."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from gilscope.tracefile.reader import open_trace

from tests.live.harness import GILSCOPE, Recorded, running
from tests.live.users import finished
from tests.pythons import python_for

pytestmark = pytest.mark.live

IS_VERSION_1 = Path("/sys/fs/cgroup/cpu").exists()
TOP = Path("/sys/fs/cgroup/cpu" if IS_VERSION_1 else "/sys/fs/cgroup")
SPINNING = "print(flush=True)\nwhile True: pass"
# As in a container, whose /sys/fs/cgroup shows its own cgroup and no other.
OWN_MOUNT = f"umount -l {TOP} && mount -t {'cgroup -o cpu' if IS_VERSION_1 else 'cgroup2'} none {TOP}"


@pytest.fixture
def cgroups():
    """The target's, which has a quota, and gilscope's. They have the same parent."""
    parent = TOP / f"gilscope-test-{os.getpid()}"
    with ExitStack() as stack:
        try:
            for folder in (parent, parent / "the target", parent / "gilscope"):
                folder.mkdir()
                stack.callback(folder.rmdir)
            if not IS_VERSION_1:
                (parent / "cgroup.subtree_control").write_text("+cpu")
            (parent / "the target" / ("cpu.cfs_quota_us" if IS_VERSION_1 else "cpu.max")).write_text("2000")
        except OSError as error:
            pytest.skip(f"a cgroup with a CPU quota can't be made here: {error}")
        yield parent / "the target", parent / "gilscope"


def within(cgroup, setup):
    enter = "sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', cgroup
    return *enter, "unshare", "--cgroup", "--mount", "sh", "-c", f'{setup} && exec "$@"', "sh"


@pytest.mark.parametrize(
    ("target_mount", "own_mount"),
    [
        pytest.param(OWN_MOUNT, OWN_MOUNT, id="two containers"),
        pytest.param("true", OWN_MOUNT, id="the target has the host's mount", marks=pytest.mark.full),
        pytest.param(f"umount -l {TOP}", "true", id="gilscope has the host's mount", marks=pytest.mark.full),
    ],
)
def test_the_limit_is_read_from_another_cgroup_namespace(tmp_path, cgroups, target_mount, own_mount):
    recorded = Recorded(tmp_path / "trace")
    with running(*within(cgroups[0], target_mount), python_for("debian"), "-Sc", SPINNING) as target:
        target.stdout.readline()
        flags = "-o", recorded.path, "--level", "waits", "--duration", 1.2
        done = finished(*within(cgroups[1], own_mount), GILSCOPE, "record", *flags, "-p", target.pid)
    assert done.returncode == 0, done.stderr
    (process,) = open_trace(recorded.path).processes.values()
    assert (process.cpu_limit, process.throttled_ns > 0) == (0.02, True)
