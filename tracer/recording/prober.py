"""Finds each image's interpreter, has the source probe it, and writes down when it was watched."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from contextlib import suppress

from ...base.errors import GilscopeError, HostError
from ...tracefile.levels import Level
from ...tracefile.records import Coverage, Gap
from ..binary.elf import Binary
from ..cpython.interpreter import Interpreter, find_interpreter
from ..process import procfs, spare_descriptors
from ..process.live import LiveMemory
from ..process.memory import Unreadable
from ..sources.source import Source, Subject
from .image import Image


class Prober:
    """Has a source probe each image that runs an interpreter, and records when it was watched."""

    def __init__(self, source: Source, is_held: Callable[[int], bool]) -> None:
        """Makes a prober for a source. `is_held` says whether a pid is being kept at its start."""
        self.probed = 0  # images so far
        self.error: GilscopeError | None = None  # of the first interpreter that ended without probes
        self.shortfall: HostError | None = None  # the first error that was our failure, not the process's
        self._source, self._is_held = source, is_held

    def inspect(self, image: Image) -> None:
        """Looks for an interpreter, and probes it. Until the loader is done, a refusal may be temporary."""
        if image.probes or not image.alive:
            return
        try:
            if not spare_descriptors.are_free(spare_descriptors.FOR_NEW_PROCESS):
                raise spare_descriptors.shortage()
            if image.space.pid != image.pid:  # there were too few descriptors at its start
                image.space, image.has_all_mappings = image.space.fork(image.pid), False
            if not image.has_all_mappings:
                image.space.refresh(time.monotonic_ns())
                if not self.is_current(image):  # those mappings are the next program's
                    return
                image.has_all_mappings = True
            if interpreter := image.interpreter or find_interpreter(image.space):
                self._probe(image, interpreter)
            image.error = None
        except GilscopeError as error:
            image.error = error if procfs.is_running(image.pid) else image.error
            self._source.decline(image.pid, image.space)
        self._note_problem(image, image.error)

    def is_current(self, image: Image) -> bool:
        """Returns whether an image is still the one that its process runs."""
        return self._source.is_current(image.pid, image.key)

    def catch_up(self, image: Image, *, is_loaded: bool = False) -> None:
        """Inspects a new image, and notes any time that it ran unprobed. If held, it must be loaded."""
        if image.probes or not image.alive or (self._is_held(image.pid) and not is_loaded):
            return
        self.inspect(image)
        if image.probes and image.probes.since and not self._is_at_start(image):
            image.add_gap("probes were being attached", image.record.start)

    def _is_at_start(self, image: Image) -> bool:
        """Returns whether an image was held in time: its runtime has not made an interpreter yet."""
        if (found := image.interpreter) and self._is_held(image.pid):
            with suppress(Unreadable), LiveMemory(image.pid) as memory:
                return not memory.u64(found.runtime + found.layout.runtime_interpreters)
        return False

    def saw_start(self, image: Image, when: int, *, is_late: bool) -> None:
        """Notes that an image has begun to report by itself. It may have ended since."""
        self.inspect(image)
        image.watched_from = when
        if is_late:
            cause = "gilscope's library had not been told about this build of Python yet"
            image.sink.add(Gap(image.record.id, cause, image.record.start, when))

    def add_library(self, image: Image, binary: Binary, mapped: int) -> None:
        """Probes a library that a probed image mapped at that time."""
        try:
            if image.probes and image.probes.add_library(binary):
                image.add_gap(f"{binary.name} was not probed yet", mapped)
        except GilscopeError as error:
            self._note_problem(image, error)

    def stop(self, images: Collection[Image], when: int) -> None:
        """Takes the probes off these images."""
        for image in images:
            if image.probes:
                image.probes.end(when)
        for image in images:  # only now, since writing may fail
            self.error = self.error or image.error
            write_coverage(image, when)

    def _probe(self, image: Image, interpreter: Interpreter) -> None:
        describe(image, interpreter)
        subject = Subject(image.record.id, image.pid, image.key, image.space, interpreter)
        probes = image.probes = self._source.probe(subject)
        image.watched_from = image.watched_from or probes.since or None
        if self._is_at_start(image):  # it has not run meanwhile, so no share of its time went unwatched
            image.watched_from = probes.window_since or image.watched_from
        if probes.missed_since_start:
            image.add_gap(probes.missed_since_start, image.record.start)
        self.probed += 1

    def _note_problem(self, image: Image, error: GilscopeError | None) -> None:
        if isinstance(error, HostError):
            self.shortfall = self.shortfall or error
        image.update(problem=error.cause if error else None)


def describe(image: Image, interpreter: Interpreter) -> None:
    """Gives an image its interpreter, and puts what is known of it in its record."""
    image.interpreter = interpreter
    image.update(
        name=procfs.process_name(image.pid) or image.record.name,
        rank=procfs.rank(image.pid) if procfs.is_running(image.pid) else image.record.rank,
        python=interpreter.version_text,
        free_threaded=interpreter.free_threaded,
    )


def write_coverage(image: Image, now: int) -> None:
    """Writes for how long an image has been watched at each level."""
    if problem := image.probes and image.probes.problem():
        image.update(problem=problem)
    if (start := image.watched_from) is not None:
        image.sink.add(Coverage(image.record.id, Level.WAITS, start, max(start, now)))
    for window in image.probes.coverage(now) if image.probes else ():
        image.sink.add(window)
