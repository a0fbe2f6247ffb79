"""Keeps the images that are followed, by key and by pid."""

from __future__ import annotations

import itertools
import time
from typing import Any

from ...tracefile.recording import Sink
from ...tracefile.records import Process
from ..process import procfs, spare_descriptors
from ..process.live_space import LiveAddressSpace
from ..sources.source import Source
from .image import Image


class Tree:
    def __init__(self, source: Source, sink: Sink) -> None:
        self.images: dict[int, Image] = {}  # by key; ended ones stay until their records are drained
        self.living: dict[int, Image] = {}  # by pid
        self._source, self._sink = source, sink
        self._process_ids, self._thread_ids = itertools.count(), itertools.count(1)

    def adopt(self, pid: int, parent: Image | None = None) -> bool:
        """Follows a process that already runs. Returns False if it is gone, or a fork has brought it in."""
        ticks = procfs.start_ticks(pid)
        if ticks is None or self._source.key_of(pid) is not None:
            return False
        self.begin(self._source.follow(pid), pid, time.monotonic_ns(), parent).start_ticks = ticks
        return True

    def begin(self, key: int, pid: int, start: int, parent: Image | None, *, forked: bool = False) -> Image:
        """Adds an image. `parent` is the one that forked it, or that it has replaced by exec."""
        # With no descriptors to spare, it gets the address space of no process, which opens nothing.
        reachable = pid if spare_descriptors.are_free(spare_descriptors.FOR_NEW_PROCESS) else 0
        if parent:
            space = parent.space.fork(reachable) if forked else parent.space.after_exec(reachable)
        else:
            space = LiveAddressSpace(reachable)
        parent_id = parent.record.id if parent else None
        record = Process(next(self._process_ids), pid, procfs.process_name(pid), start, parent_id)
        image = self.living[pid] = self._add(key, record, space, procfs.start_ticks(pid))
        return image

    def end(self, image: Image, when: int, **how: Any) -> None:
        """Notes an image's exit or exec. `how` has more fields for its Process record."""
        image.update(end=when, **how)
        image.space.forget_process()
        if self.living.get(image.pid) is image:
            del self.living[image.pid]

    def image(self, key: int, now: int) -> Image:
        """Returns the image with this key, or a stand-in if the note of its start was lost."""
        if key not in self.images:
            self._add(
                key, Process(next(self._process_ids), 0, "unknown", now, end=now), LiveAddressSpace(0), None
            )
        return self.images[key]

    def latest(self, pid: int) -> Image | None:
        """Returns the last image of a process that lives or has just ended."""
        ended = (image for image in reversed(self.images.values()) if image.pid == pid)
        return self.living.get(pid) or next(ended, None)

    def thread_id(self, tid: int) -> int:
        """Returns the id of a followed thread that lives or has just ended, or 0."""
        for image in reversed(self.images.values()):
            if tid in image.threads or tid == image.pid:
                return image.thread(tid).id
        return 0

    def _add(self, key: int, record: Process, space: LiveAddressSpace, start_ticks: int | None) -> Image:
        image = self.images[key] = Image(
            key=key,
            record=record,
            space=space,
            start_ticks=start_ticks,
            sink=self._sink,
            thread_ids=self._thread_ids,
        )
        self._sink.add(record)
        return image

    def forget_ended(self, before: int) -> None:
        for image in [i for i in self.images.values() if i.record.end is not None and i.record.end < before]:
            del self.images[image.key]

    def close_files(self) -> None:
        """Lets go of every process's binaries, once no more stacks are to be named."""
        for image in self.images.values():
            image.space.close()
