"""Attaches to a job that is already running: a process, with all its descendants."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from ...base.errors import GilscopeError, TargetError
from ..process import procfs
from .image import Image
from .notes import NoteReader
from .prober import Prober
from .tree import Tree


def check_targets(pids: Iterable[int]) -> dict[int, int | None]:
    """Returns when each process started, by pid. Raises unless each may be traced."""
    started = {pid: procfs.start_ticks(pid) for pid in map(procfs.check_readable, pids)}
    if os.getpid() in started:
        raise TargetError("gilscope can't record its own process.", "Run it from another.")
    return started


def follow_family(root: int, start_ticks: int | None, tree: Tree, notes: NoteReader) -> list[Image]:
    """Follows a process and its descendants, and returns their images."""
    if procfs.start_ticks(root) != start_ticks:  # the pid may have gone to a stranger while we loaded
        raise _ended(root)
    # The source follows whatever a process forks once it is adopted, so none slips through.
    new, family = [root], {root}
    while new:
        adopted = [tree.adopt(pid, tree.living.get(procfs.parent(pid) or 0)) for pid in new]
        looks_again = any(adopted) or new == [root]
        new = [pid for pid in procfs.descendants(root) if pid not in family] if looks_again else []
        family.update(new)
    notes.read()
    return [image for image in tree.images.values() if image.pid in family]


def probe_family(root: int, images: list[Image], prober: Prober, is_interrupted: Callable[[], bool]) -> None:
    """Probes each interpreter among the images. Raises if there is none that can be probed."""
    for image in images:
        if prober.probed and is_interrupted():
            image.update(problem="The recording was ended while gilscope was attaching.")
        else:
            prober.inspect(image)
    if not any(image.probes for image in images) and not (prober.probed and is_interrupted()):
        has_left = any(image.pid == root and not prober.is_current(image) for image in images)
        raise _refusal(root, images, has_left=has_left)


def _ended(pid: int) -> GilscopeError:
    return TargetError(f"Process {pid} ended before it could be traced.", "Launch it with: record -- ...")


def _refusal(root: int, images: list[Image], *, has_left: bool) -> GilscopeError:
    if error := next((image.error for image in images if image.error), None):
        return error
    if procfs.is_ending(root):
        return _ended(root)
    if has_left:
        return TargetError(
            f"Process {root} called exec, so its program ended before it could be traced.", "Try again."
        )
    return TargetError(
        f"Process {root} runs no Python, and no descendant does.", "Look for the PID with: pgrep -af python"
    )
