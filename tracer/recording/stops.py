"""Notes for how long each process of a launched job was stopped, where the source can't see the scheduler."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from ..process import procfs
from .image import Image
from .job import is_in_our_group

_SHORTEST_PAUSE_NS = 400_000_000  # A busy host may delay us for less.


class StopTimer:
    def __init__(self, root: int, living: Mapping[int, Image]) -> None:
        """`root` is the command's pid, and `living` always has the job's images."""
        self._root, self._living = root, living
        self._looked = self._ticked = time.monotonic_ns()
        self._stopped: set[Image] = set()
        self._pauses: deque[tuple[Image, int]] = deque()

    def tick(self) -> None:
        """Notices that Ctrl-Z has stopped us with the job: we are late, and our child has been continued.

        Call it many times a second, from a thread that has nothing long to do.
        """
        was_continued, before = self._was_root_continued(), self._ticked
        self._ticked = time.monotonic_ns()
        if was_continued and (pause := self._ticked - before) > _SHORTEST_PAUSE_NS:
            self._pauses += [(i, pause) for i in list(self._living.values()) if is_in_our_group(i.pid)]

    def look(self) -> None:
        """Updates the images' records. A stop of the job alone counts from one call to another."""
        before, since, self._looked = self._stopped, self._looked, time.monotonic_ns()
        probed = (image for image in self._living.values() if image.probes)
        self._stopped = {i for i in probed if (task := procfs.task(i.pid, i.pid)) and task.state == "T"}
        self._pauses += [(image, self._looked - since) for image in before & self._stopped]
        while self._pauses:
            image, length = self._pauses.popleft()
            image.update(stopped_ns=image.record.stopped_ns + length)

    def _was_root_continued(self) -> bool:
        with suppress(ChildProcessError):
            return os.waitid(os.P_PID, self._root, os.WCONTINUED | os.WNOHANG) is not None
        return False
