"""Keeps the uprobes of one interpreter's process. Some are always on, and the rest are on in windows."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial

from ....base.errors import HostError
from ....tracefile.levels import Level
from ....tracefile.records import Coverage, Hold
from ...binary.elf import Binary
from ...cpython.interpreter import Interpreter
from ...options import Options
from ...process import procfs, spare_descriptors
from ..map_values import describe, holds_of
from ..ops import Probe
from ..source import Subject
from .kernel import Kernel
from .overhead import Usage
from .sites import plan
from .uprobes import Plan, Uprobes

_WATCHED_DELETES = 20_000  # in each process. They cost it about 50 ms.


class EbpfProbes:
    """Sets and removes the uprobes of one image. source.Probes says what the recorder asks of it.

    The limiter's thread opens and closes windows, while the recorder's thread adds libraries.
    """

    def __init__(self, kernel: Kernel, uprobes: Uprobes, options: Options, subject: Subject) -> None:
        interpreter = subject.interpreter
        self.pid = subject.pid
        self.since = 0
        self.missed_since_start: str | None = None
        self._kernel, self._uprobes, self._options = kernel, uprobes, options
        self._process, self._image = subject.process, subject.key
        self._lock = threading.Lock()
        self._settings = describe(interpreter)
        self._seen: set[Binary] = set()
        self._always: Plan = {}
        self._windowed: Plan = {}
        self._always_links: list[int] = []
        self._window_links: list[int] = []
        self._deletes: Plan = {}
        self._delete_links: list[int] = []
        is_forked = kernel.targets.get(self._image) is not None
        if options.level == Level.LOCKS and not options.overhead_limit and not is_forked:
            self._settings.deletes_left = _WATCHED_DELETES
        self.window_since: int | None = None
        self._closed_windows: list[Coverage] = []
        self._ended = False
        self._windows_wanted = options.level != Level.WAITS
        self._add_plan(interpreter.module.binary, lambda level: plan.python_probes(interpreter, level))
        for module in interpreter.libc.modules:
            self._add_libc(module.binary, interpreter)

    @property
    def is_open(self) -> bool:
        return self.window_since is not None

    def problem(self) -> None:
        return None  # `start` raises instead

    def _add_libc(self, binary: Binary, interpreter: Interpreter) -> None:
        self._add_plan(binary, lambda level: plan.libc_probes(binary, interpreter, level))

    def _add_plan(self, binary: Binary, probes: Callable[[Level], list[Probe]]) -> tuple[Plan, Plan]:
        always = probes(Level.WAITS)
        windowed = [probe for probe in probes(self._options.level) if probe not in always]
        for table, new in ((self._always, always), (self._windowed, windowed)):
            if new:
                table.setdefault(binary, []).extend(new)
        return {binary: always}, {binary: windowed}

    def add_library(self, binary: Binary) -> bool:
        if binary in self._seen:
            return False
        self._seen.add(binary)
        throws = self._options.throws
        with self._lock:
            always, windowed = self._add_plan(binary, lambda level: plan.cxx_probes(binary, level, throws))
            before = len(self._always_links) + len(self._window_links)
            if self._settings.attachment and not self._ended:
                self._always_links += self._attach(always, self._settings.attachment)
            if self.is_open:
                self._window_links += self._attach(windowed, self._settings.window)
            if self._settings.deletes_left and (deletes := plan.delete_probes(binary)):
                self._deletes[binary] = deletes
                if self.is_open:
                    self._delete_links += self._attach({binary: deletes}, self._settings.window)
            return len(self._always_links) + len(self._window_links) > before

    def stop_watching_deletes(self) -> None:
        with self._lock:
            self._settings.deletes_left = 0
            self._uprobes.detach(self._delete_links)
            self._deletes, self._delete_links = {}, []

    def start(self, subject: Subject, waits_per_period: int) -> None:
        """Sets the probes that are always on."""
        self._settings.waits_per_period = waits_per_period
        loaded = [module.binary for module in subject.space.modules]
        for binary in [*loaded, *plan.likely_cxx_runtimes(subject.space, subject.interpreter)]:
            self.add_library(binary)
        self.since = time.monotonic_ns()
        self._attach_always()
        if self._uprobes.multi and procfs.outlives_main_thread(self.pid):
            self.missed_since_start = self.main_thread_exited(self.since)

    def _attach_always(self) -> None:
        with self._lock:
            self._uprobes.detach(self._always_links)
            token = self._uprobes.token()
            self._always_links = self._attach(self._always, token)
            self._publish(attachment=token)

    def open_window(self) -> None:
        with self._lock:
            if self.is_open or self._ended or not self._windows_wanted:
                return
            token = self._uprobes.token()
            self._window_links = self._attach(self._windowed, token)
            self._delete_links = self._attach(self._deletes, token)
            # Only now do the probes count, so that no lock is seen whose unlock could be missed.
            self.window_since = time.monotonic_ns()
            self._publish(window=token, level=self._options.level)

    def close_window(self, end: int | None = None) -> None:
        with self._lock:
            if self.window_since is None:
                return
            self._publish(window=0, level=Level.WAITS)
            window = self._coverage(self.window_since, end or time.monotonic_ns())
            self._closed_windows.append(window)
            self.window_since = None
            # The hottest are the last in a plan.
            self._uprobes.detach(reversed(self._window_links + self._delete_links))
            self._window_links, self._delete_links = [], []

    def main_thread_exited(self, when: int) -> str:
        # Uprobes fall silent when the thread that they were set on exits. A perf event can be opened on
        # another thread, but uprobe_multi takes only a process's first.
        if self._uprobes.multi:
            self._windows_wanted = False
            self.close_window(when)
            return "the main thread has exited, after which only waits can be seen"
        was_open = self.is_open
        self.close_window()
        self._attach_always()
        if was_open:
            self.open_window()
        return "the main thread exited, and probes were attached again"

    def end(self, when: int) -> None:
        self._ended = True
        self.close_window(when)
        with self._lock:
            self._kernel.targets.delete(self._image)
            self._uprobes.detach(self._always_links)
            self._always_links = []

    def coverage(self, now: int) -> Iterable[Coverage]:
        with self._lock:
            windows, self._closed_windows = self._closed_windows, []
            return (
                windows if self.window_since is None else [*windows, self._coverage(self.window_since, now)]
            )

    def _coverage(self, start: int, end: int) -> Coverage:
        return Coverage(self._process, self._options.level, start, max(start, end))

    def held_locks(self, tid: int) -> list[Hold]:
        window = self._settings.window
        thread = self._kernel.threads.get(tid) if window else None
        if not thread or (thread.image, thread.window) != (self._image, window):
            return []
        return holds_of(thread, partial(self._kernel.lock, self._image))

    def pointer_to_lock(self, address: int) -> int:
        lock = self._kernel.lock(self._image, address)
        return lock.object if lock else 0

    def gil_stuck_at(self) -> int:
        target = self._kernel.targets.get(self._image)
        return target.starved if target else 0

    def usage(self) -> Usage | None:
        process = self._kernel.processes.get(self.pid)
        return Usage(process.hits, process.sleeps) if process and process.image == self._image else None

    def _publish(self, **changes: int) -> None:
        self._settings = self._kernel.targets.get(self._image) or self._settings
        for name, value in changes.items():
            setattr(self._settings, name, value)
        try:
            self._kernel.targets.put(self._image, self._settings)
        except OSError as error:
            raise HostError(
                f"There is no room to follow process {self.pid}: {error.strerror}.", "Trace fewer at a time."
            ) from None

    def _attach(self, probes: Plan, token: int) -> list[int]:
        # A perf event is tied to a thread, and the first may have exited. uprobe_multi wants the process.
        for tid in [self.pid] if self._uprobes.multi else procfs.thread_ids(self.pid):
            if self.usage() is None:  # so the pid may be a stranger's by now
                break
            try:
                return self._uprobes.attach(probes, tid, token)
            except OSError as error:
                if error.errno == errno.EMFILE:
                    raise spare_descriptors.shortage() from None
                if error.errno != errno.ESRCH:
                    raise HostError(
                        f"The kernel refused a uprobe on process {self.pid}: {error.strerror}.",
                        "Run `gilscope doctor -p PID` to see what is missing.",
                    ) from None
        return []
