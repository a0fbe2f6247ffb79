"""A recording: loads the probes, starts or attaches to the processes, and moves what they do into a Sink."""

from __future__ import annotations

import os
import resource
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from types import TracebackType

from ..tracefile.errors import GilscopeError, TargetError
from ..tracefile.events import Type
from ..tracefile.recording import Sink
from ..tracefile.records import Header, Level
from . import host, procfs
from .captures import Captures
from .engines.base import SIZES
from .forks import Forks
from .governor import Governor
from .kernel import syscalls
from .kernel.loaded import Kernel
from .kernel.uprobes import Keeper, Uprobes
from .launch import Launch
from .options import Options
from .streams import Streams
from .tree import Image, Tree
from .watch import Watch

_DRAIN_EVERY = 20_000_000
_HURRY = 0.005  # seconds between the pump's turns while a window is being paid for, or stacks may pour in
_RELEASE_EVERY = 100_000_000
_TIDY_EVERY = 400_000_000
# For the stacks that are left at the end. Someone who stopped the recording expects it to end at once.
_NAMING_NS, _NAMING_AFTER_EXIT_NS = 200_000_000, 10_000_000_000
_SLICE = 4_000_000  # of naming stacks, before looking for new processes again
_LINGER = 2_000_000_000  # how long the ids of an ended thread or process are kept for late records
_GRACE = 0.4  # seconds from SIGTERM to SIGKILL
_PATIENCE = 5  # seconds, for one that even SIGKILL doesn't end


class Recorder:
    """A context manager. Call `step` until it returns False, or until you have seen enough."""

    def __init__(self, options: Options, make_sink: Callable[[Header], Sink]) -> None:
        self.options = options
        self.exit_code: int | None = None  # of a launched command, or minus its signal; set on leaving
        self.ended_command = False  # it was still running, and we ended it
        self._make_sink = make_sink
        self._stack = ExitStack()
        self._launch: Launch | None = None
        self._stopping = threading.Event()
        self._failure: BaseException | None = None
        self._started = self._command_is_ending = False
        self._next_release = self._next_tidy = self._recovered = 0

    @property
    def ready(self) -> bool:
        """Whether an interpreter has its probes."""
        return self._started and self._tree.probed > 0

    @property
    def events(self) -> int:
        return self._streams.events

    @property
    def lost(self) -> int:
        return self._streams.lost

    @property
    def snapshots(self) -> int:
        return self._watch.snapshots

    def __enter__(self) -> Recorder:
        with ExitStack() as stack:
            self._start(stack)
            self._stack, self._started = stack.pop_all(), True
        return self

    def _start(self, stack: ExitStack) -> None:
        options = self.options
        host.check_host()
        pids = {pid: procfs.start_ticks(pid) for pid in map(procfs.check_readable, options.pids)}
        if os.getpid() in pids:
            raise TargetError("gilscope can't record its own process.", "Run it from another.")
        if options.command:
            host.check_launching()
            self._launch = Launch(options.command, options.ignored_signals)  # before we open anything
            stack.callback(self._reap, self._launch)
        stack.enter_context(_ROOM)
        keeper = stack.enter_context(closing(Keeper()))
        kernel = self._kernel = stack.enter_context(Kernel(options.engine, {**SIZES, **options.sizes}))
        uprobes = Uprobes(kernel, keeper)
        stack.callback(uprobes.detach, kernel.attach_tracepoints())
        self._governor = Governor(uprobes, options.overhead_limit)
        self.header = procfs.new_header(
            options.level, max_overhead=options.overhead_limit, throws=options.throws, engine=kernel.engine
        )
        sink = self._make_sink(self.header)
        tree = self._tree = Tree(kernel, uprobes, self._governor, options, sink)
        self._streams, self._captures = Streams(kernel, tree, sink), Captures(kernel, tree, sink)
        self._watch, self._forks = Watch(kernel, tree, self._captures, sink), Forks(kernel, tree)
        self._pump = threading.Thread(target=self._run_pump, name="pump", daemon=True)
        self._pump.start()
        stack.callback(self._stop_probing)
        self._poll = select.poll()
        self._poll.register(tree.fd, select.POLLIN)
        if self._launch:
            stack.callback(self._end_command, self._launch)
            stack.callback(self._stop_probing)
            self._poll.register(self._launch.fd, select.POLLIN)
            tree.held = self._launch.loading
            tree.adopt(self._launch.pid)
            self._launch.start()
        else:
            self._attach(pids)

    def _attach(self, pids: dict[int, int | None]) -> None:
        tree = self._tree
        for root, ticks in pids.items():
            if procfs.start_ticks(root) != ticks:  # the pid may have gone to a stranger while we loaded
                raise _ended(root)
            # The kernel brings in whatever a process forks once it is adopted, so none slips through.
            queue, family = [root], {root}
            while queue:
                for pid in queue:
                    tree.adopt(pid, tree.living.get(procfs.parent(pid) or 0))
                queue = [pid for pid in procfs.descendants(root) if pid not in family]
                family.update(queue)
                queue = [pid for pid in queue if not self._kernel.processes.get(pid)]
            tree.read_notes()
            images = [image for image in tree.images.values() if image.pid in family]
            for image in images:
                tree.inspect(image)
                if image.probing:
                    self._watch.adopt(image)
            if not any(image.probing for image in images):
                raise _refusal(root, images)

    def step(self) -> bool:
        """Waits at most about 0.1 s. False once the processes are gone."""
        tree, now = self._tree, time.monotonic_ns()
        if self._failure:
            raise self._failure
        busy = self._captures.backlog or self._watch.busy
        self._poll.poll(1 if busy else max(0, self._next_release - now) / 1e6)
        tree.read_notes()
        if self._launch:
            self._answer(self._launch)
        if (now := time.monotonic_ns()) >= self._next_release:
            self._next_release = now + _RELEASE_EVERY
            released = self._streams.release()
            self._watch.see(released)
            for child, lock, kind in self._forks.see(released, self._streams.upcoming()):
                self._streams.insert(child, Type.REINIT, lock, kind)
            self._watch.look(self._streams.released)
        if now >= self._next_tidy:
            self._next_tidy = now + _TIDY_EVERY
            self._tidy(now)
        self._watch.work()
        self._captures.resolve_until(time.monotonic_ns() + _SLICE)
        return bool(tree.living or self._followed())

    def _followed(self) -> set[int]:
        """The kernel's map has orphans, and those whose notes were lost. It drops one as its exit begins."""
        processes = self._kernel.processes
        pids = processes.numbers()
        gone = {pid for pid in pids if not procfs.is_running(pid)}  # with no room in the map of threads
        for pid in gone:
            processes.delete(pid)
        return pids - gone

    def _answer(self, launch: Launch) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(launch.fd)
        while not launch.loaded.empty():
            pid = launch.loaded.get()
            self._tree.read_notes()
            if image := self._tree.living.get(pid):
                image.listed = False
                self._tree.inspect(image)
                if image.error and pid == launch.pid:
                    raise image.error  # before it has run any Python
            launch.answer(bool(image and (image.interpreter or image.error)))
        launch.let_go({pid for pid, image in self._tree.living.items() if image.probing})

    def _tidy(self, now: int) -> None:
        self._tree.check_lives()
        if self.lost > self._recovered:
            self._recovered = self.lost
            self._tree.recover()
        for image in self._tree.living.values():
            self._tree.write_coverage(image, self._streams.released)
        if not self._captures.backlog:
            self._tree.forget_ended(now - _LINGER)
            self._streams.forget_threads(now - _LINGER)

    def _run_pump(self) -> None:
        """Each wake-up costs the target a little, so they are frequent only while that matters."""
        # An import's locks can fill the ring of stacks in a few hundredths of a second.
        floods = self.options.level == Level.LOCKS and not self.options.overhead_limit
        drained, pause = 0, _HURRY
        try:
            while not self._stopping.wait(pause):
                pause = _HURRY if self._governor.settle() or floods else _DRAIN_EVERY / 1e9
                self._captures.drain()
                now = time.monotonic_ns()
                if now - drained >= _DRAIN_EVERY:
                    drained = now
                    self._streams.drain()
        except BaseException as error:  # for `step` to raise
            self._failure = error

    def _stop_probing(self) -> None:
        if not self._stopping.is_set():
            self._stopping.set()
            self._pump.join()
            self._tree.stop(time.monotonic_ns())

    def finish(self, progress: Callable[[int], None] | None = None) -> int:
        """Takes the probes off, and writes what is left. Returns the time at which the recording ended."""
        self._watch.last_look()
        self._stop_probing()
        end = time.monotonic_ns()
        self._streams.drain()
        self._streams.release(everything=True)
        self._captures.finish(_NAMING_NS if self._tree.living else _NAMING_AFTER_EXIT_NS, progress)
        if not self.ready:
            name = self.options.command[0]
            if self._tree.living and not self._tree.error:
                raise TargetError(
                    f"{name} had run no Python yet when the recording ended.", "Give it more time."
                )
            raise self._tree.error or TargetError(
                f"{name} ran no Python, so there was nothing to record.",
                "Give a command that starts a CPython interpreter.",
            )
        return max(end, self._streams.released)

    def _end_command(self, launch: Launch) -> None:
        self._tree.check_lives()
        self.ended_command = launch.pid in self._followed()
        deadline = time.monotonic() + _GRACE
        warned: set[int] = set()
        while (pids := self._followed()) and time.monotonic() < deadline + _PATIENCE:
            late = time.monotonic() > deadline
            for pid in pids if late else pids - warned:
                self._signal(pid, signal.SIGKILL if late else signal.SIGTERM)
            warned |= pids
            launch.abandon()  # only now, so that one that we refused runs no further
            self._poll.poll(10)
            self._tree.check_lives()
        self._command_is_ending = launch.pid not in pids

    def _signal(self, pid: int, number: int) -> None:
        """A pidfd stays with its process, and a pid leaves the map before it can go to a stranger."""
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError), ExitStack() as stack:
            stack.callback(os.close, fd := os.open(f"/proc/{pid}", os.O_RDONLY))  # it serves as a pidfd
            if self._kernel.processes.get(pid):
                syscalls.send_signal(fd, number)

    def _reap(self, launch: Launch) -> None:
        self.exit_code = launch.close(ending=self._command_is_ending)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._stack.close()


def _ended(pid: int) -> GilscopeError:
    return TargetError(f"Process {pid} ended before it could be traced.", "Launch it with: record -- ...")


def _refusal(root: int, images: list[Image]) -> GilscopeError:
    if error := next((image.error for image in images if image.error), None):
        return error
    if not procfs.is_running(root):
        return _ended(root)
    return TargetError(
        f"Process {root} runs no Python, and no descendant does.", "Look for the PID with: pgrep -af python"
    )


class _Room:
    """Each binary and, on older kernels, each probe takes a descriptor. And the pump must get its turn.

    These are settings of the whole process, so the last of several recordings puts them back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limits = resource.getrlimit(resource.RLIMIT_NOFILE)
                self._interval = sys.getswitchinterval()
                resource.setrlimit(resource.RLIMIT_NOFILE, (self._limits[1], self._limits[1]))
                sys.setswitchinterval(0.001)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                resource.setrlimit(resource.RLIMIT_NOFILE, self._limits)
                sys.setswitchinterval(self._interval)


_ROOM = _Room()
