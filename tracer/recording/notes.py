"""Keeps the tree up to date from the notes of fork, exec, mmap and exit, and makes up for lost ones."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

from ...base.errors import TargetError
from ...tracefile.records import SwitchInterval
from ..process import procfs
from ..sources import abi
from ..sources.source import Source
from .image import Image
from .prober import Prober, describe
from .tree import Tree

_WHAT = {value: name for name, value in abi.CONSTANTS.items() if name.startswith("WHAT_")}


class NoteReader:
    def __init__(self, source: Source, tree: Tree, prober: Prober) -> None:
        self.read_until = 0  # every note up to this time has been read
        self._source, self._tree, self._prober = source, tree, prober
        self._notes = source.notes()
        self.fd = self._notes.fd  # is readable when a note wants a quick answer
        self._to_inspect: set[Image] = set()

    def read(self) -> None:
        self.read_until = time.monotonic_ns()
        for note in self._notes.drain():
            what = _WHAT[note.what]
            if what in ("WHAT_FORK", "WHAT_VFORK"):
                self._forked(note, shares_memory=what == "WHAT_VFORK")
            elif what == "WHAT_EXEC":
                self._execed(note)
            elif what == "WHAT_MAPPING":
                self._mapped(note)
            elif image := self._tree.images.get(note.image):
                self._changed(image, what, note)
        # Only now, since most children have gone on to exec or exit within the same batch.
        images, self._to_inspect = self._to_inspect, set()
        for image in images:
            self._prober.catch_up(image)

    def end_the_missing(self) -> None:
        """Ends the images whose exit came just before we listened, or whose note of it was lost."""
        gone = [
            image
            for image in self._tree.living.values()
            if procfs.start_ticks(image.pid) != image.start_ticks or not procfs.is_running(image.pid)
        ]
        self.read()
        for image in gone:
            if self._source.key_of(image.pid) == image.key:
                self._source.unfollow(image.pid)
            self._end(image, time.monotonic_ns())

    def add_the_unknown(self) -> None:
        """Adds the images whose note of a fork or an exec was lost. The source follows them all the same."""
        tree = self._tree
        followed = {pid: self._source.key_of(pid) for pid in self._source.followed()}
        self.read()
        for pid, key in followed.items():
            if key is None or (key in tree.images and tree.images[key].pid) or not procfs.is_running(pid):
                continue
            now = time.monotonic_ns()
            if before := tree.living.get(pid):
                self._end(before, now, execed=True)
            parent = before or tree.living.get(procfs.parent(pid) or 0)
            self._prober.catch_up(tree.begin(key, pid, now, parent))

    def _end(self, image: Image, when: int, **how: Any) -> None:
        if image.alive:
            self._prober.stop([image], when)
            self._tree.end(image, when, **how)

    def _forked(self, note: Any, shares_memory: bool) -> None:
        parent = self._tree.image(note.arg, note.time)
        child = self._tree.begin(note.image, note.pid, note.time, parent, forked=True)
        child.has_all_mappings = parent.has_all_mappings
        child.update(name=parent.record.name, rank=parent.record.rank)
        if parent.interpreter and not shares_memory:
            child.watched_from = note.time
            describe(child, parent.interpreter)
            child.update(name=parent.record.name, switch_interval=parent.record.switch_interval)
            child.thread(note.tid, note.ns_tid, _name(note))
            self._to_inspect.add(child)

    def _execed(self, note: Any) -> None:
        before = self._tree.image(note.arg, note.time)
        self._end(before, note.time, execed=True)
        image = self._tree.begin(note.image, note.pid, note.time, before)
        image.update(name=_name(note))
        self._to_inspect.add(image)

    def _changed(self, image: Image, what: str, note: Any) -> None:
        if what == "WHAT_THREAD":
            image.thread(note.tid, note.ns_tid, _name(note))
        elif what == "WHAT_THREAD_END":
            image.update_thread(image.thread(note.tid, note.ns_tid), native_name=_name(note))
            image.exits += 1
            if note.tid == image.pid and note.arg and image.probes:
                image.add_gap(image.probes.main_thread_exited(note.time), note.time)
        elif what == "WHAT_INTERVAL":
            image.saw_switch_interval(SwitchInterval(note.time, note.arg * 1000))
        elif what == "WHAT_MANY_DELETES" and image.probes:
            image.probes.stop_watching_deletes()
        elif what == "WHAT_MISSED_HOLD":
            image.update(missed_holds=True)
        elif what == "WHAT_WATCHED":
            self._prober.saw_start(image, note.time, is_late=bool(note.arg))
        elif what == "WHAT_EXIT":
            is_known = note.arg != abi.CONSTANTS["UNKNOWN_STATUS"]
            self._end(image, note.time, exit=os.waitstatus_to_exitcode(note.arg) if is_known else None)

    def _mapped(self, note: Any) -> None:
        if not note.length:
            living = self._tree.living.values()
            self._read_mappings([image for image in living if note.pid in (0, image.pid)], note.time)
        if not note.length or not (image := self._tree.living.get(note.pid)):
            return
        path = os.fsdecode(note.path)
        module = image.space.add_mapping(note.time, note.address, note.length, note.offset, path)
        if not image.probes:
            self._to_inspect.add(image)
        elif module:
            self._prober.add_library(image, module.binary, note.time)

    def _read_mappings(self, images: list[Image], when: int) -> None:
        """Makes up for missing notes of mappings, from /proc."""
        for image in images:
            if not image.probes:
                image.has_all_mappings = False
                self._to_inspect.add(image)
                continue
            with suppress(TargetError):
                image.space.refresh(when)
            for module in image.space.modules:
                self._prober.add_library(image, module.binary, when)


def _name(note: Any) -> str:
    """Returns the kernel's name for the thread that made a note."""
    return str(note.name.decode(errors="replace"))
