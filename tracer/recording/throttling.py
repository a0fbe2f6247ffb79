"""Notes in each process's record for how long its cgroup has been throttled."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..process.cgroups import Throttling, cpu_cgroup, quotas
from .image import Image


def note_throttling(images: Iterable[Image]) -> None:
    """Updates these images' records, from the one of each image's cgroups that was throttled most."""
    by_cgroup: dict[object, dict[Path, Throttling]] = {}
    for image in images:
        if not (cgroup := cpu_cgroup(image.pid)):
            continue
        if cgroup not in by_cgroup:
            by_cgroup[cgroup] = quotas(image.pid, *cgroup)
        found = by_cgroup[cgroup]
        before = image.throttled_before = {
            folder: image.throttled_before.get(folder, state.throttled_ns) for folder, state in found.items()
        }
        since = [(state.throttled_ns - before[folder], state.cpus) for folder, state in found.items()]
        throttled_ns, cpus = max(since, default=(0, 0.0))
        if throttled_ns > image.record.throttled_ns:
            image.update(throttled_ns=throttled_ns, cpu_limit=cpus)
