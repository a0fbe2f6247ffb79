"""Reads for how long a process's cgroups could not run, because they had used up their CPU quota.

/proc names a cgroup, and the cgroup at the top of a mount, by a path from the root of *our* cgroup namespace.
So the two can be compared, whoever has the mount. From another container, both begin with `..`, and only the
process itself may have a mount that shows its cgroup.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...base.linux import O_PATH
from ..binary.files import Descriptor, open_within

# A line of mountinfo: the cgroup at its top, where it is mounted, a "2" for that version, and its options.
_MOUNT = re.compile(rb"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S+ (\S+)$", re.M)
_ESCAPE = re.compile(rb"\\([0-7]{3})")
_MAX_FILE_BYTES = 1 << 18


class Throttling(NamedTuple):
    """The state of one cgroup that has a quota."""

    cpus: float  # how many it may use
    throttled_ns: int  # since it was made, summed over the CPUs


def cpu_cgroup(pid: int) -> tuple[PurePosixPath, bool] | None:
    """Returns the cgroup that shares out a process's CPU time, and whether that is one of version 2."""
    with suppress(OSError):
        rows = [
            os.fsdecode(line).split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_bytes().splitlines()
        ]
        found = [row for row in rows if "cpu" in row[1].split(",")] or [row for row in rows if not row[1]]
        return (PurePosixPath(found[0][2]), not found[0][1]) if found else None
    return None


def quotas(pid: int, cgroup: PurePosixPath, is_version_2: bool) -> dict[Path, Throttling]:
    """Returns the state of each cgroup with a quota, from a process's own upwards, by its folder."""
    for owner in (Path("/proc/self"), Path(f"/proc/{pid}")):
        with suppress(OSError):
            for top, mount in _mounts(owner, is_version_2):
                if (own := _place(pid, cgroup, top, owner, mount)) is not None:
                    folders = (mount / each for each in (own, *own.parents))
                    return {each: state for each in folders if (state := _state(owner, each, is_version_2))}
    return {}


def _mounts(owner: Path, is_version_2: bool) -> Iterator[tuple[PurePosixPath, Path]]:
    """Yields each mount that a process has of the CPU's cgroups: the cgroup at its top, and its folder."""
    for top, folder, two, options in _MOUNT.findall((owner / "mountinfo").read_bytes()):
        if two if is_version_2 else b"cpu" in options.split(b","):
            yield PurePosixPath(_unescaped(top)), Path(_unescaped(folder))


def _unescaped(field: bytes) -> str:
    return os.fsdecode(_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field))


def _place(pid: int, cgroup: PurePosixPath, top: PurePosixPath, owner: Path, mount: Path) -> Path | None:
    """Returns where a process's cgroup lies within a mount, or None if it doesn't."""
    ups = cgroup.parts.count("..")
    hidden = top.parts.count("..") - ups
    if not hidden:
        return Path(cgroup.relative_to(top)) if cgroup.is_relative_to(top) else None
    if hidden < 0 or top.name != "..":
        return None
    # The mount begins higher above our namespace's root than the path climbs. No name tells the way down.
    seen_from_here = owner / "root" / mount.relative_to("/")
    for above in seen_from_here.glob("*/" * hidden):
        place = above.relative_to(seen_from_here).joinpath(*cgroup.parts[1 + ups :])
        with suppress(OSError):
            if str(pid) in _read(owner, mount / place / "cgroup.procs").split():
                return place
    return None


def _read(owner: Path, path: Path) -> str:
    """Reads a file within a process's root. That process may have put anything there."""
    with (
        closing(Descriptor(os.open(owner / "root", O_PATH))) as root,
        os.fdopen(open_within(root.fd, str(path)), errors="replace") as file,
    ):
        return file.read(_MAX_FILE_BYTES)


def _state(owner: Path, folder: Path, is_version_2: bool) -> Throttling | None:
    def read(name: str) -> str:
        return _read(owner, folder / name)

    with suppress(OSError, ValueError, KeyError, ZeroDivisionError):  # no quota is "max", or -1 in version 1
        if is_version_2:
            quota, period = read("cpu.max").split()
            key, unit_ns = "throttled_usec", 1000
        else:
            quota, period = read("cpu.cfs_quota_us"), read("cpu.cfs_period_us")
            key, unit_ns = "throttled_time", 1
        if (cpus := int(quota) / int(period)) > 0:
            counts = dict(line.split() for line in read("cpu.stat").splitlines())
            return Throttling(cpus, int(counts[key]) * unit_ns)
    return None
