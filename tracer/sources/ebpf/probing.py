"""The probes on one interpreter's process: those that are always on, and windows of the rest."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from ....base.errors import HostError
from ....tracefile.levels import Level
from ....tracefile.records import Coverage
from ...binary.elf import Binary
from ...cpython.interpreter import Interpreter
from ...options import Options
from ...process import descriptors, procfs
from . import abi
from .loaded import Kernel
from .sites import plan
from .sites.ops import Probe
from .uprobes import Plan, Uprobes


class Probing:
    """The governor's thread opens and closes windows, while the recorder's adds libraries."""

    def __init__(
        self,
        kernel: Kernel,
        uprobes: Uprobes,
        options: Options,
        *,
        process: int,
        pid: int,
        image: int,
        interpreter: Interpreter,
    ) -> None:
        self.pid = pid
        self._kernel, self._uprobes, self._options = kernel, uprobes, options
        self._process, self._image = process, image
        self._lock = threading.Lock()
        self._settings = _describe(interpreter)
        self._seen: set[Binary] = set()
        self._always: Plan = {}
        self._windowed: Plan = {}
        self._always_links: list[int] = []
        self._window_links: list[int] = []
        self.opened: int | None = None  # when the open window began
        self._closed_windows: list[Coverage] = []
        self._ended = False
        self._windows_wanted = options.level != Level.WAITS
        self._add_plan(interpreter.module.binary, lambda level: plan.python_probes(interpreter, level))
        for module in interpreter.libc.modules:
            self._add_libc(module.binary, interpreter)

    @property
    def is_open(self) -> bool:
        return self.opened is not None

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
        """Probes a C++ runtime, if the binary holds one. True if that set probes."""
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
            return len(self._always_links) + len(self._window_links) > before

    def start(self) -> None:
        """May be called again, to move the probes to a thread that is still alive."""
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
            # Only now do the probes count, so that no lock is seen whose unlock could be missed.
            self.opened = time.monotonic_ns()
            self._publish(window=token, level=self._options.level)

    def close_window(self, end: int | None = None) -> None:
        with self._lock:
            if self.opened is None:
                return
            self._publish(window=0, level=Level.WAITS)
            window = self._coverage(self.opened, end or time.monotonic_ns())
            self._closed_windows.append(window)
            self.opened = None
            self._uprobes.detach(reversed(self._window_links))  # the hottest are the last in a plan
            self._window_links = []

    def give_up_windows(self, end: int) -> None:
        self._windows_wanted = False
        self.close_window(end)

    def end(self, end: int) -> None:
        self._ended = True
        self.close_window(end)
        with self._lock:
            self._kernel.targets.delete(self._image)
            self._uprobes.detach(self._always_links)
            self._always_links = []

    def coverage(self, now: int) -> Iterable[Coverage]:
        """The windows that have closed since the last call, and the open one so far."""
        with self._lock:
            windows, self._closed_windows = self._closed_windows, []
            return windows if self.opened is None else [*windows, self._coverage(self.opened, now)]

    def _coverage(self, start: int, end: int) -> Coverage:
        return Coverage(self._process, self._options.level, start, max(start, end))

    def window(self) -> int:
        return int(self._settings.window)

    def hits(self) -> int | None:
        """None once the process has exited, or has gone on to another program."""
        process = self._kernel.processes.get(self.pid)
        return process.hits if process and process.image == self._image else None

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
            if self.hits() is None:  # so the pid may be a stranger's by now
                break
            try:
                return self._uprobes.attach(probes, tid, token)
            except OSError as error:
                if error.errno == errno.EMFILE:
                    raise descriptors.shortage() from None
                if error.errno != errno.ESRCH:
                    raise HostError(
                        f"The kernel refused a uprobe on process {self.pid}: {error.strerror}.",
                        "Run `gilscope doctor -p PID` to see what is missing.",
                    ) from None
        return []


def _describe(interpreter: Interpreter) -> Any:
    """The `struct target` from which the BPF program reads this interpreter."""
    layout = interpreter.layout
    names = [name for name, _ in abi.struct("layout")._fields_]
    walked = (layout.frame_previous + 8, layout.frame_code + 8, layout.frame_instruction + 8)
    return abi.struct("target")(
        runtime=interpreter.runtime,
        true_address=interpreter.true_address,
        text_start=interpreter.module.start,
        text_end=interpreter.module.end,
        tls_index=interpreter.tls_index,
        tstate_slot=interpreter.tstate_slot,
        pthread_offset=interpreter.libc.pthread_offset,
        tid_offset=interpreter.libc.tid_offset,
        frame_size=max(*walked, layout.frame_owner + 1, layout.frame_is_entry + 1, layout.frame_tlbc + 4),
        parking_lot=interpreter.version >= (3, 13),
        level=Level.WAITS,
        layout=abi.struct("layout")(**{name: getattr(layout, name) for name in names}),
    )
