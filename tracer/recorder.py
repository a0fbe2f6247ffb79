"""A recording: loads the probes, starts or attaches to the processes, and moves what they do into a Sink."""

from __future__ import annotations

import os
import resource
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from types import TracebackType

from ..base.errors import GilscopeError, TargetError, UnsupportedError
from ..tracefile.events import Type
from ..tracefile.levels import Level
from ..tracefile.recording import Sink
from ..tracefile.records import Header, KillReason, Process
from .job import SAME_SIGNAL_NS, Job
from .launch import Launch
from .options import Options
from .process import descriptors, procfs
from .sources.ebpf import host
from .sources.ebpf.engines.base import EVENT_TRACEPOINTS, JOB_TRACEPOINTS, SIZES
from .sources.ebpf.forks import Forks
from .sources.ebpf.loaded import Kernel
from .sources.ebpf.overhead import Governor
from .sources.ebpf.stack_ring import Captures
from .sources.ebpf.streams import Streams
from .sources.ebpf.uprobes import Keeper, Uprobes
from .tree import Image, Tree
from .watch import Watch

_DRAIN_EVERY = 20_000_000
_HURRY = 0.005  # seconds between the pump's turns while a window is being paid for, or stacks may pour in
_RELEASE_EVERY = 100_000_000
_TIDY_EVERY = 400_000_000
_SLICE = 4_000_000  # of naming stacks, before looking for new processes again
_LINGER = 2_000_000_000  # how long the ids of an ended thread or process are kept for late records
_LONGEST_LINGER_NS = 60_000_000_000  # the same, for stacks that wait to be named
_UNTRACED_STEP_S = 0.05


class Recorder:
    """A context manager. Call `step` until it returns False, or until you have seen enough.

    Leaving it never ends a launched command: that takes `end_command`, and more steps.
    """

    def __init__(
        self,
        options: Options,
        make_sink: Callable[[Header], Sink],
        is_interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        """`is_interrupted` tells whether a signal has asked for the end, which hurries the long steps."""
        self.options = options
        self.exit_code: int | None = None  # of a launched command, or minus its signal; set on leaving
        self.job: Job | None = None  # a launched command's processes
        self._make_sink, self._is_interrupted = make_sink, is_interrupted
        self._stack = ExitStack()
        self._launch: Launch | None = None
        self._stopping = threading.Event()
        self._failure: BaseException | None = None
        self._started = self._command_has_ended = False
        self._verdicts: list[bool] = []  # for the programs that the launcher holds: whether each is Python
        self._event_links: list[int] = []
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

    @property
    def shortfall(self) -> GilscopeError | None:
        """Why some process has fewer probes than was asked, if that is gilscope's failure."""
        return self._tree.shortfall if self._started else None

    def followed(self) -> set[int]:
        return self._kernel.followed()

    def left_behind(self) -> list[Process]:
        """Returns the processes that live on after a launched command has ended."""
        living = self._tree.living
        return [image.record for image in living.values()] if self.job and self.job.root not in living else []

    def was_cut_short(self) -> bool:
        """Whether a launched command may have had no chance to tidy up after itself."""
        return self.job is not None and (self.job.is_ending or (self.exit_code or 0) < 0)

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
        if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < descriptors.FOR_LOADING:
            raise descriptors.shortage()
        if options.command:
            host.check_launching()
            self._launch = Launch(options)  # before we open anything
            stack.callback(self._reap, self._launch)
        stack.enter_context(_ROOM)
        keeper = stack.enter_context(closing(Keeper()))
        kernel = self._kernel = stack.enter_context(Kernel(options.engine, {**SIZES, **options.sizes}))
        uprobes = self._uprobes = Uprobes(kernel, keeper)
        stack.callback(uprobes.detach, kernel.attach_tracepoints(JOB_TRACEPOINTS))
        self._event_links = kernel.attach_tracepoints(EVENT_TRACEPOINTS)
        stack.callback(self._detach_events)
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
            self.job = Job(
                kernel,
                self._launch.pid,
                grace_s=options.grace,
                ignored_signals=options.ignored_signals,
                is_wrapper=lambda pid: pid in tree.living and not tree.living[pid].record.python,
            )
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
                if tree.probed and self._is_interrupted():
                    tree.update(image, problem="The recording was ended while gilscope was attaching.")
                    continue
                tree.inspect(image)
                if image.probing:
                    self._watch.adopt(image)
            if not any(image.probing for image in images) and not (tree.probed and self._is_interrupted()):
                raise _refusal(root, images)

    def step(self) -> bool:
        """Waits at most about 0.1 s. False once the processes are gone."""
        tree, now = self._tree, time.monotonic_ns()
        if failure := self._failure or (self._launch and self._launch.failure):
            raise failure
        # Only now, so that the caller can say that it is recording before the command prints anything.
        while self._launch and self._verdicts:
            self._launch.answer(self._verdicts.pop(0))
        busy = self._captures.backlog or self._watch.busy
        self._poll.poll(1 if busy else max(0, self._next_release - now) / 1e6)
        tree.read_notes()
        if self._launch and self.job:
            self._inspect_held(self._launch, self.job)
            self._step_job(self.job)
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
        if not descriptors.are_free(descriptors.FOR_RECORDING):
            raise descriptors.shortage()
        return bool(tree.living or self.followed()) and not (self.job and self.job.is_unkillable)

    def _inspect_held(self, launch: Launch, job: Job) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(launch.fd)
        while not launch.loaded.empty():
            pid = launch.loaded.get()
            self._tree.read_notes()
            if image := self._tree.living.get(pid):
                image.listed = False
                self._tree.inspect(image)
                if isinstance(image.error, UnsupportedError) and pid == job.root:
                    job.kill([pid], KillReason.REFUSED)  # before it has run any Python
                    raise image.error
            self._verdicts.append(bool(image and (image.interpreter or image.error)))
        launch.let_go({pid for pid, image in self._tree.living.items() if image.probing})

    def _step_job(self, job: Job) -> None:
        job.step()
        for pid, reason in job.killed.items():
            if image := self._tree.living.get(pid):
                self._tree.update(image, killed=reason)

    def end_command(self, number: int, received: int | None) -> None:
        """Tells the launched command to end, with a signal that we `received` then, or of our own accord."""
        assert self.job
        began = received or time.monotonic_ns()
        try:
            if not self._stopping.is_set():
                # A signal for the whole job may have ended some of it before we noticed ours.
                since = began - SAME_SIGNAL_NS if received else began
                for image in list(self._tree.images.values()):
                    if image.pid and (image.record.end or since) >= since:
                        self._tree.update(image, told_to_end=began)
                self._watch.last_look()  # a hang is gone once the signal has arrived
        finally:
            self.job.end(number, began)

    def command_runs(self) -> bool:
        """Whether a launched command has yet to end. Once it has been told to, its descendants count too."""
        if not self.job or self.job.is_unkillable:
            return False
        followed = self.followed()
        return self.job.root in followed or (self.job.is_ending and bool(followed))

    def stop_tracing(self) -> None:
        """Takes the probes off and holds no program any more. Only `step_untraced` may follow."""
        with ExitStack() as steps:  # each is taken even if another fails
            steps.callback(self._tree.close_files)
            steps.callback(self._stop_probing)
            steps.callback(self._detach_events)
            if self._launch:
                self._launch.abandon()

    def step_untraced(self) -> None:
        time.sleep(_UNTRACED_STEP_S)
        if self.job:
            self.job.step()

    def _detach_events(self) -> None:
        links, self._event_links = self._event_links, []
        self._uprobes.detach(links)

    def _tidy(self, now: int) -> None:
        self._tree.check_lives()
        if self.lost > self._recovered:
            self._recovered = self.lost
            self._tree.recover()
        for image in self._tree.living.values():
            self._tree.write_coverage(image, self._streams.released)
        # A stack that is still to be named needs its process and thread. On a busy host there is always one.
        before = max(self._captures.oldest(now), now - _LONGEST_LINGER_NS) - _LINGER
        self._tree.forget_ended(before)
        self._streams.forget_threads(before)
        self._captures.forget_ended()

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
            self._kernel.set_timer(False)
            self._tree.stop(time.monotonic_ns())

    def finish(self, progress: Callable[[int], None] | None = None) -> int:
        """Takes the probes off, and writes what is left. Returns the time at which the recording ended."""
        self._watch.last_look()
        self._stop_probing()
        end = time.monotonic_ns()
        self._streams.drain()
        self._streams.release(everything=True)
        self._captures.finish(lambda: bool(self._tree.living) or self._is_interrupted(), progress)
        if not self.ready:
            name = self.options.command[0]
            if (self._tree.living or (self.job and self.job.is_ending)) and not self._tree.error:
                raise TargetError(
                    f"{name} had run no Python yet when the recording ended.", "Give it more time."
                )
            raise self._tree.error or TargetError(
                f"{name} ran no Python, so there was nothing to record.",
                "Give a command that starts a CPython interpreter.",
            )
        return max(end, self._streams.released)

    def _reap(self, launch: Launch) -> None:
        self.exit_code = launch.close(wait=self._command_has_ended)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._stack:
            self._command_has_ended = self.job is not None and not self._kernel.processes.get(self.job.root)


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
