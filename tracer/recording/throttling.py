"""Notes in each process's record for how long its cgroup has been throttled."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from ..process.cgroups import cpu_cgroups, read_throttling
from .image import Image


def note_throttling(images: Iterable[Image]) -> None:
    """Updates these images' records, from the one of each image's cgroups that was throttled most."""
    read = cache(read_throttling)
    for image in images:
        found = {folder: state for folder in cpu_cgroups(image.pid) if (state := read(folder))}
        before = image.throttled_before = {
            folder: image.throttled_before.get(folder, state.throttled_ns) for folder, state in found.items()
        }
        since = [(state.throttled_ns - before[folder], state.cpus) for folder, state in found.items()]
        throttled_ns, cpus = max(since, default=(0, 0.0))
        if throttled_ns > image.record.throttled_ns:
            image.update(throttled_ns=throttled_ns, cpu_limit=cpus)
