"""The processes and threads that we follow, kept up from the kernel's notes of fork, exec, mmap and exit."""

from __future__ import annotations

import dataclasses
import itertools
import os
import time
from dataclasses import dataclass, field
from typing import Any

from ..base.errors import GilscopeError, HostError
from ..tracefile.levels import Level
from ..tracefile.recording import Sink
from ..tracefile.records import Coverage, Gap, Process, Thread
from .cpython.interpreter import Interpreter, find_interpreter
from .options import Options
from .process import descriptors, procfs
from .process.space import AddressSpace
from .sources.ebpf import abi
from .sources.ebpf.loaded import Kernel
from .sources.ebpf.overhead import Governor
from .sources.ebpf.probing import Probing
from .sources.ebpf.sites import plan
from .sources.ebpf.uprobes import Uprobes

_Note = abi.struct("note")
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_WHAT = {value: name for name, value in abi.CONSTANTS.items() if name.startswith("WHAT_")}


@dataclass(eq=False)
class Image:
    """One program in one process, from its start or exec to its exec or exit."""

    key: int  # the BPF program's number for it
    record: Process
    space: AddressSpace
    start_ticks: int | None
    interpreter: Interpreter | None = None
    probing: Probing | None = None
    error: GilscopeError | None = None  # why it has no probes, though it has an interpreter
    watched_from: int | None = None
    listed: bool = False  # `space` was filled from /proc or from the parent, so mappings only add to it
    threads: dict[int, Thread] = field(default_factory=dict)  # the living, by tid
    by_native_id: dict[int, int] = field(default_factory=dict)
    named_locks: set[int] = field(default_factory=set)
    exits: int = 0

    @property
    def pid(self) -> int:
        return self.record.pid

    @property
    def alive(self) -> bool:
        return self.record.end is None


class Tree:
    def __init__(
        self, kernel: Kernel, uprobes: Uprobes, governor: Governor, options: Options, sink: Sink
    ) -> None:
        self.images: dict[int, Image] = {}  # by key; ended ones stay until their records are drained
        self.living: dict[int, Image] = {}  # by pid
        self.held: set[int] = set()  # pids that the launcher keeps from running until they are probed
        self.probed = 0
        self.noted_until = 0
        self.error: GilscopeError | None = None  # of the first interpreter that could not be probed
        self.shortfall: HostError | None = None  # the first that was our failure, not the process's
        self._kernel, self._uprobes, self._governor = kernel, uprobes, governor
        self._options, self._sink = options, sink
        self._notes = kernel.ring("notes")
        self.fd = self._notes.fd  # readable when a note wants a quick answer
        self._process_ids, self._thread_ids = itertools.count(), itertools.count()
        self._keys = itertools.count(1)
        self._changed: set[Image] = set()

    # ---- Processes ----

    def adopt(self, pid: int, parent: Image | None = None) -> Image | None:
        """Follows a process that already runs. None if it is gone, or if a fork has brought it in."""
        ticks = procfs.start_ticks(pid)
        if ticks is None or self._kernel.processes.get(pid):
            return None
        key = next(self._keys)
        self._kernel.processes.put(pid, self._kernel.processes.value(image=key))
        image = self._begin(key, pid, time.monotonic_ns(), _space_of(pid, parent), parent)
        image.start_ticks = ticks
        return image

    def _begin(self, key: int, pid: int, start: int, space: AddressSpace, parent: Image | None) -> Image:
        name = procfs.process_name(pid)
        record = Process(next(self._process_ids), pid, name, start, parent.record.id if parent else None)
        image = self.images[key] = self.living[pid] = Image(key, record, space, procfs.start_ticks(pid))
        self._sink.add(record)
        return image

    def update(self, image: Image, **changes: Any) -> None:
        record = dataclasses.replace(image.record, **changes)
        if record != image.record:
            image.record = record
            self._sink.add(record)

    def inspect(self, image: Image) -> None:
        """Looks for an interpreter, and probes it. Until the loader is done, a refusal may not last."""
        if image.probing or not image.alive:
            return
        try:
            if not _within_reach(image.pid):
                raise descriptors.shortage()
            if image.space.pid != image.pid:  # there were too few descriptors at its start
                image.space, image.listed = image.space.fork(image.pid), False
            if not image.listed:
                image.space.refresh(time.monotonic_ns())
                image.listed = True
            image.interpreter = image.interpreter or find_interpreter(image.space)
            if image.interpreter:
                self._probe(image, image.interpreter)
            image.error = None
        except GilscopeError as error:
            image.error = error if procfs.is_running(image.pid) else image.error
        self._note_shortfall(image.error)
        self.update(image, problem=image.error.cause if image.error else None)
        if image.probing and self._uprobes.multi and procfs.outlives_main_thread(image.pid):
            self._outlive_main_thread(image, image.probing, image.record.start)

    def _note_shortfall(self, error: GilscopeError | None) -> None:
        if isinstance(error, HostError):
            self.shortfall = self.shortfall or error

    def _describe(self, image: Image, interpreter: Interpreter) -> None:
        self.update(
            image,
            name=procfs.process_name(image.pid) or image.record.name,
            rank=procfs.rank(image.pid) if procfs.is_running(image.pid) else image.record.rank,
            python=interpreter.version_text,
            free_threaded=interpreter.free_threaded,
        )

    def _probe(self, image: Image, interpreter: Interpreter) -> None:
        self._describe(image, interpreter)
        probing = Probing(
            self._kernel,
            self._uprobes,
            self._options,
            process=image.record.id,
            pid=image.pid,
            image=image.key,
            interpreter=interpreter,
        )
        binaries = [module.binary for module in image.space.modules]
        try:
            for binary in [*binaries, *plan.likely_cxx_runtimes(image.space, interpreter)]:
                probing.add_library(binary)
            image.watched_from = image.watched_from or time.monotonic_ns()
            probing.start()
            self._governor.add(probing)
        except GilscopeError:
            probing.end(time.monotonic_ns())
            raise
        if image.pid in self.held:  # it has not run meanwhile, so no share of its time went unwatched
            image.watched_from = probing.opened or image.watched_from
        image.probing = probing
        self.probed += 1

    def _finish(self, image: Image, end: int, **how: Any) -> None:
        if not image.alive:
            return
        if image.probing:
            image.probing.end(end)
        self.error = self.error or image.error
        self.write_coverage(image, end)
        self.update(image, end=end, **how)
        image.space.forget_process()
        if self.living.get(image.pid) is image:
            del self.living[image.pid]

    def write_coverage(self, image: Image, now: int) -> None:
        if image.watched_from is not None:
            start = image.watched_from
            self._sink.add(Coverage(image.record.id, Level.WAITS, start, max(start, now)))
        for window in image.probing.coverage(now) if image.probing else ():
            self._sink.add(window)

    def stop(self, end: int) -> None:
        """Takes the probes off those that live on."""
        for image in self.living.values():
            if image.probing:
                image.probing.end(end)
        for image in self.living.values():  # only now, since writing may fail
            self.error = self.error or image.error
            self.write_coverage(image, end)

    def close_files(self) -> None:
        """Lets go of every process's binaries, once no more stacks are to be named."""
        for image in self.images.values():
            image.space.close()

    def check_lives(self) -> None:
        """Ends those whose exit we can't hear of: it came just before we listened, or its note was lost."""
        gone = [
            image
            for image in self.living.values()
            if procfs.start_ticks(image.pid) != image.start_ticks or not procfs.is_running(image.pid)
        ]
        self.read_notes()
        for image in gone:
            if (process := self._kernel.processes.get(image.pid)) and process.image == image.key:
                self._kernel.processes.delete(image.pid)
            self._finish(image, time.monotonic_ns())

    def recover(self) -> None:
        """Takes in those whose note of a fork or exec was lost. The kernel's map has them all the same."""
        followed = {pid: self._kernel.processes.get(pid) for pid in self._kernel.processes.numbers()}
        self.read_notes()
        for pid, process in followed.items():
            known = process and self.images.get(process.image)
            if process and not (known and known.pid) and procfs.is_running(pid):
                now = time.monotonic_ns()
                if before := self.living.get(pid):
                    self._finish(before, now, execed=True)
                parent = before or self.living.get(procfs.parent(pid) or 0)
                self._catch_up(self._begin(process.image, pid, now, _space_of(pid, parent), parent))

    def forget_ended(self, before: int) -> None:
        for image in [i for i in self.images.values() if i.record.end is not None and i.record.end < before]:
            del self.images[image.key]

    def image(self, key: int, now: int) -> Image:
        """A stand-in, if the note of its start was lost."""
        if key not in self.images:
            record = Process(next(self._process_ids), 0, "unknown", now, end=now)
            self.images[key] = Image(key, record, AddressSpace(0), None)
            self._sink.add(record)
        return self.images[key]

    # ---- Threads ----

    def thread(self, image: Image, tid: int, ns_tid: int | None = None, name: str = "") -> Thread:
        if tid not in image.threads:
            if ns_tid is None and (task := procfs.task(image.pid, tid)):
                ns_tid, name = task.ns_tid, task.name
            thread = Thread(next(self._thread_ids), image.record.id, tid, ns_tid or tid, name)
            # `threading` calls the first thread so, and in a forked child the thread that is left.
            thread = dataclasses.replace(thread, name="MainThread") if tid == image.pid else thread
            image.threads[tid] = thread
            image.by_native_id[thread.ns_tid] = tid
            self._sink.add(thread)
        return image.threads[tid]

    def update_thread(self, image: Image, thread: Thread, **changes: Any) -> None:
        changed = dataclasses.replace(thread, **changes)
        if changed != thread:
            image.threads[thread.tid] = changed
            self._sink.add(changed)

    def forget_thread(self, image: Image, tid: int) -> None:
        """Its id may go to another."""
        if thread := image.threads.pop(tid, None):
            image.by_native_id.pop(thread.ns_tid, None)

    # ---- Notes ----

    def read_notes(self) -> None:
        self.noted_until = time.monotonic_ns()
        for raw in self._notes.drain():
            note = _Note.from_buffer_copy(raw)
            what = _WHAT[note.what]
            if what in ("WHAT_FORK", "WHAT_VFORK"):
                self._forked(note, shares_memory=what == "WHAT_VFORK")
            elif what == "WHAT_EXEC":
                self._execed(note)
            elif image := self.images.get(note.image):
                self._noted(image, what, note)
        # Only now, since most children have gone on to exec or exit within the same batch.
        changed, self._changed = self._changed, set()
        for image in changed:
            self._catch_up(image)

    def _forked(self, note: Any, shares_memory: bool) -> None:
        parent = self.image(note.arg, note.time)
        child = self._begin(
            note.image, note.pid, note.time, parent.space.fork(_within_reach(note.pid)), parent
        )
        child.listed = parent.listed
        self.update(child, name=parent.record.name, rank=parent.record.rank)
        if parent.interpreter and not shares_memory:
            child.interpreter, child.watched_from = parent.interpreter, note.time
            self._describe(child, parent.interpreter)
            self.update(child, name=parent.record.name, switch_interval=parent.record.switch_interval)
            self.thread(child, note.tid, note.ns_tid, _text(note.name))
            self._changed.add(child)

    def _execed(self, note: Any) -> None:
        before = self.image(note.arg, note.time)
        self._finish(before, note.time, execed=True)
        image = self._begin(note.image, note.pid, note.time, _space_of(note.pid, before), before)
        self.update(image, name=_text(note.name))
        self._changed.add(image)

    def _noted(self, image: Image, what: str, note: Any) -> None:
        if what == "WHAT_THREAD":
            self.thread(image, note.tid, note.ns_tid, _text(note.name))
        elif what == "WHAT_THREAD_END":
            thread = self.thread(image, note.tid, note.ns_tid)
            self.update_thread(image, thread, native_name=_text(note.name))
            image.exits += 1
            if note.tid == image.pid and note.arg and image.probing:
                self._outlive_main_thread(image, image.probing, note.time)
        elif what == "WHAT_EXIT":
            self._finish(image, note.time, exit=os.waitstatus_to_exitcode(note.arg))
        else:
            self._mapped(image, note)

    def _mapped(self, image: Image, note: Any) -> None:
        module = image.space.add_mapping(
            note.time, note.address, note.length, note.offset, os.fsdecode(note.path)
        )
        if not image.probing:
            self._changed.add(image)
        elif module:
            try:
                if image.probing.add_library(module.binary):
                    self._gap(image, f"{module.binary.name} was not probed yet", note.time)
            except GilscopeError as error:
                self._note_shortfall(error)
                self.update(image, problem=error.cause)

    def _catch_up(self, image: Image) -> None:
        if image.probing or not image.alive or image.pid in self.held:
            return
        self.inspect(image)
        if image.probing:
            self._gap(image, "probes were being attached", image.record.start)

    def _outlive_main_thread(self, image: Image, probing: Probing, start: int) -> None:
        """Uprobes fall silent when the thread that they were set on exits. A perf event can be opened on
        another, but uprobe_multi takes only a process's first."""
        if self._uprobes.multi:
            probing.give_up_windows(start)
            self._gap(image, "the main thread has exited, after which only waits can be seen", start)
            return
        was_open = probing.is_open
        probing.close_window()
        probing.start()
        if was_open:
            probing.open_window()
        self._gap(image, "the main thread exited, and probes were attached again", start)

    def _gap(self, image: Image, cause: str, start: int) -> None:
        self._sink.add(Gap(image.record.id, cause, start, time.monotonic_ns()))


def _within_reach(pid: int) -> int:
    """Returns the pid, or 0 if there are no descriptors to spare for reading that process."""
    return pid if descriptors.are_free(descriptors.FOR_NEW_PROCESS) else 0


def _space_of(pid: int, relative: Image | None) -> AddressSpace:
    """Returns an empty address space, which shares its relative's root until it is seen to have another."""
    return relative.space.after_exec(_within_reach(pid)) if relative else AddressSpace(_within_reach(pid))


def _text(name: bytes) -> str:
    return name.decode(errors="replace")


def python_text(raw: Any) -> str | None:
    """A `struct text`, or None if it is no string that the BPF program could read."""
    if raw.width not in _ENCODINGS:
        return None
    return bytes(raw.data)[: raw.size].decode(_ENCODINGS[raw.width], errors="replace")
