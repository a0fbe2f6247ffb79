"""Reads for how long a process's cgroups could not run, because they had used up their CPU quota."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/sys/fs/cgroup")


class Throttling(NamedTuple):
    """The state of one cgroup that has a quota."""

    cpus: float  # how many it may use
    throttled_ns: int  # since it was made, summed over the CPUs


def cpu_cgroups(pid: int) -> Iterator[Path]:
    """Yields the folders of the cgroups whose quota would bind a process: its own, and those above it."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/cgroup").read_text(errors="surrogateescape").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            own = PurePosixPath(path.lstrip("/"))
            if (not controllers or "cpu" in controllers.split(",")) and ".." not in own.parts:
                yield from (_ROOT / controllers / each for each in (own, *own.parents))


def read_throttling(folder: Path) -> Throttling | None:
    """Returns the state of a cgroup of version 1 or 2, or None if it has no quota."""
    with suppress(OSError, ValueError, KeyError):  # no quota is "max", or -1 in version 1
        if (folder / "cpu.max").exists():
            quota, period = (folder / "cpu.max").read_text().split()
            key, unit_ns = "throttled_usec", 1000
        else:
            quota, period = ((folder / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
            key, unit_ns = "throttled_time", 1
        if (cpus := int(quota) / int(period)) > 0:
            counts = dict(line.split() for line in (folder / "cpu.stat").read_text().splitlines())
            return Throttling(cpus, int(counts[key]) * unit_ns)
    return None
