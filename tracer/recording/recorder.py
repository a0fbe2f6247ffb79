"""Opens a source, starts or attaches to the processes, and writes what they do to a Sink."""

from __future__ import annotations

import select
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from ...base.errors import GilscopeError, HostError, TargetError, UnsupportedError
from ...tracefile.events import Type
from ...tracefile.levels import Level
from ...tracefile.recording import Sink
from ...tracefile.records import Gap, Header, KillReason, Process
from ..options import Options
from ..process import procfs, spare_descriptors
from ..sources.registry import choose_source
from ..sources.source import ENDED_UNPROBED
from ..sources.start_hold import StartHold
from . import attach
from .endings import SharedSignals, Telling
from .event_reader import EventReader
from .inherited_locks import InheritedLocks
from .job import SAME_SIGNAL_NS, Job
from .launch import Launch
from .notes import NoteReader
from .own_process import RECORDING_SETTINGS
from .prober import Prober, write_coverage
from .snapshot_taker import SnapshotTaker
from .stack_reader import StackReader
from .stops import StopTimer
from .throttling import note_throttling
from .tree import Tree
from .witness import Witness

_DRAIN_EVERY_NS = 20_000_000
_FAST_DRAIN_EVERY_S = 0.005  # while a window is being paid for, or stacks may pour in
_WRITE_EVERY_NS = 100_000_000
_TIDY_EVERY_NS = 400_000_000
_NAMING_SLICE_NS = 4_000_000  # of naming stacks, before looking for new processes again
_LINGER_NS = 2_000_000_000  # how long the ids of an ended thread or process are kept for late records
_LONGEST_LINGER_NS = 60_000_000_000  # the same, for stacks that wait to be named
_UNTRACED_STEP_S = 0.05


class Recorder:
    """Runs one recording, as a context manager.

    Call `step` until it returns False or you have seen enough, and then `finish`.
    Leaving it never ends a launched command: that takes `job.end`, and more steps.
    """

    def __init__(
        self,
        options: Options,
        make_sink: Callable[[Header], Sink],
        is_interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        """Prepares a recording. Long steps hurry once `is_interrupted` says that a signal has come."""
        self.options = options
        self.exit_code: int | None = None  # of a launched command, or minus its signal; set on leaving
        self.job: Job | None = None  # a launched command's processes
        self.ebpf_refusal: HostError | None = None  # why `auto` has chosen the preload engine, if it has
        self.shared_signals = SharedSignals()
        self.obeyed_signal: int | None = None  # one of those, if it has ended the command
        self._make_sink, self._is_interrupted = make_sink, is_interrupted
        self._stack = ExitStack()
        self._launch: Launch | None = None
        self._hold: StartHold | None = None
        self._stops: StopTimer | None = None
        self._stopping = threading.Event()
        self._drain_pause_s = _FAST_DRAIN_EVERY_S
        self._drain_failure: BaseException | None = None
        self._started = self._command_has_ended = False
        self._to_release: list[int] = []  # the held Pythons that have been inspected
        self._next_write = self._next_tidy = self._lost_at_last_tidy = self._covered_until = 0

    @property
    def ready(self) -> bool:
        """Returns whether an interpreter has its probes."""
        return self._started and self._prober.probed > 0

    @property
    def events(self) -> int:
        return self._events.events

    @property
    def lost(self) -> int:
        return self._events.lost

    @property
    def snapshots(self) -> int:
        return self._snapshots.snapshots

    def is_ready_to_copy(self, moment: float, patience_s: float) -> bool:
        """Returns whether the sink has the events, stacks and coverage up to a time of `time.monotonic`.

        From `patience_s` after that time, it returns True whatever is missing.
        """
        until = int(moment * 1e9)
        has_caught_up = self._covered_until >= until and self._stacks.oldest(until) >= until
        return has_caught_up or time.monotonic() > moment + patience_s

    @property
    def shortfall(self) -> GilscopeError | None:
        """Returns why some process has fewer probes than were asked for, if that is gilscope's failure."""
        return self._prober.shortfall if self._started else None

    def left_behind(self) -> list[Process]:
        """Returns the processes that live on after a launched command has ended."""
        living = self._tree.living
        return [image.record for image in living.values()] if self.job and self.job.root not in living else []

    def was_cut_short(self) -> bool:
        """Returns whether a launched command may have had no chance to tidy up after itself."""
        return self.job is not None and (self.job.is_ending or (self.exit_code or 0) < 0)

    def __enter__(self) -> Recorder:
        with ExitStack() as stack:
            self._start(stack)
            self._stack, self._started = stack.pop_all(), True
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._command_has_ended = self.job is not None and self._source.key_of(self.job.root) is None

    def _start(self, stack: ExitStack) -> None:
        options = self.options
        open_source, self.ebpf_refusal = choose_source(options)
        targets = attach.check_targets(options.pids)
        if options.command:
            # This comes before we open anything, which its fork would inherit.
            self._launch = Launch(options, needs_hold=open_source.needs_hold)
            stack.callback(self._reap, self._launch)
        stack.enter_context(RECORDING_SETTINGS)
        source = self._source = stack.enter_context(closing(open_source(options)))
        self.header = source.new_header()
        sink = self._make_sink(self.header)
        tree = self._tree = Tree(source, sink)
        self._prober = Prober(source, self._launch.is_held if self._launch else lambda _: False)
        notes = self._notes = NoteReader(source, tree, self._prober)
        self._events = EventReader(source, tree, notes, sink)
        self._stacks = StackReader(source, tree, notes, sink)
        self._snapshots = SnapshotTaker(source, tree, notes, self._stacks, sink)
        self._inherited_locks = InheritedLocks(tree)
        self._drainer = threading.Thread(target=self._keep_draining, name="drain", daemon=True)
        self._drainer.start()
        stack.callback(self._stop_probing)
        self._poll = select.poll()
        self._poll.register(notes.fd, select.POLLIN)
        if self._launch:
            self._start_command(self._launch, stack.enter_context(closing(Witness())))
        for root, start_ticks in targets.items():
            images = attach.follow_family(root, start_ticks, tree, notes)
            attach.probe_family(root, images, self._prober, self._is_interrupted)
            for image in images:
                if image.probes:
                    self._snapshots.adopt(image)

    def _start_command(self, launch: Launch, witness: Witness) -> None:
        living = self._tree.living
        self.job = Job(
            self._source,
            witness,
            launch.pid,
            grace_s=self.options.grace,
            ignored_signals=self.options.ignored_signals,
            is_wrapper=lambda pid: pid in living and not living[pid].record.python,
            was_member=lambda pid: self._source.key_of(pid) is not None or bool(self._tree.latest(pid)),
        )
        if hold := launch.hold:
            self._hold = hold
            self._poll.register(hold.fd, select.POLLIN)
        if not self.header.scheduler:
            self._stops = StopTimer(launch.pid, living)
        self._tree.adopt(launch.pid)
        launch.start(self._source)

    def step(self) -> bool:
        """Does a little of each job, waiting at most 0.1 s. Returns False once the processes are gone."""
        if self._drain_failure:
            raise self._drain_failure
        # Only now, so that the caller can say that it is recording before the command prints anything.
        while self._hold and self._to_release:
            self._hold.release(self._to_release.pop())
        busy = self._stacks.busy or self._snapshots.busy
        due = min(self._next_write, self._snapshots.next_sample)
        if self._stacks.has_more_coming:  # in the ring, which the other thread is about to drain
            due = min(due, time.monotonic_ns() + int(self._drain_pause_s * 1e9))
        self._poll.poll(1 if busy else max(0, due - time.monotonic_ns()) / 1e6)
        self._notes.read()
        if self._hold and self.job:
            self._inspect_held(self._hold, self.job)
        if self.job:
            self._step_job(self.job)
        if (now := time.monotonic_ns()) >= self._next_write:
            self._next_write = now + _WRITE_EVERY_NS
            self._write_events()
        if now >= self._next_tidy:
            self._next_tidy = now + _TIDY_EVERY_NS
            self._tidy(now)
        self._snapshots.work()
        self._stacks.name_until(time.monotonic_ns() + _NAMING_SLICE_NS)
        if not spare_descriptors.are_free(spare_descriptors.FOR_RECORDING):
            raise spare_descriptors.shortage()
        return bool(self._tree.living or self._source.followed()) and not (
            self.job and self.job.is_unkillable
        )

    def _inspect_held(self, hold: StartHold, job: Job) -> None:
        for pid in hold.arrivals():
            self._source.look_at(pid)
            self._notes.read()
            if image := self._tree.living.get(pid):
                image.has_all_mappings = False
                self._prober.catch_up(image, is_loaded=True)
                if isinstance(image.error, UnsupportedError) and pid == job.root and hold.is_held(pid):
                    job.kill([pid], KillReason.REFUSED)  # before it has run any Python
                    raise image.error
            elif (image := self._tree.latest(pid)) and not image.probes and image.record.end:
                image.sink.add(Gap(image.record.id, ENDED_UNPROBED, image.record.start, image.record.end))
            self._to_release.append(pid)
        if hold.has_ended:
            self._poll.unregister(hold.fd)
            self._hold = None

    def _step_job(self, job: Job) -> None:
        job.step()
        for pid, reason in job.killed.items():
            if image := self._tree.living.get(pid):
                image.update(killed=reason)

    def _write_events(self) -> None:
        written = self._events.write()
        self._snapshots.see(written)
        for child, lock, kind in self._inherited_locks.see(written, self._events.upcoming()):
            self._events.insert(child, Type.REINIT, lock, kind)
        if self._events.snapshots_wanted:
            self._events.snapshots_wanted = False
            self._snapshots.ask_for_rounds()
        self._snapshots.schedule(self._events.written_until)

    def _tidy(self, now: int) -> None:
        self._notes.end_the_missing()
        self._note_commands_exit()
        if self.lost > self._lost_at_last_tidy:
            self._lost_at_last_tidy = self.lost
            self._notes.add_the_unknown()
        self._covered_until = self._events.written_until
        for image in self._tree.living.values():
            write_coverage(image, self._covered_until)
        note_throttling(image for image in self._tree.living.values() if image.probes)
        if self._stops:
            self._stops.look()
        # A stack that is still to be named needs its process and thread. On a busy host there is always one.
        before = max(self._stacks.oldest(now), now - _LONGEST_LINGER_NS) - _LINGER_NS
        self._tree.forget_ended(before)
        self._events.forget_threads(before)
        self._stacks.forget_ended()

    def _note_commands_exit(self) -> None:
        """Gives the command the status that we know as its parent, since a source may have missed it."""
        image = self._tree.latest(self._launch.pid) if self._launch else None
        if not image or image.record.end is None or image.record.execed:
            return
        if image.record.exit is None:
            image.update(exit=procfs.zombie_exit(image.pid))
        if image.record.exit is not None:
            obeyed = self.shared_signals.settle(image.record.exit, image.record.end)
            self.obeyed_signal = self.obeyed_signal or obeyed

    def _keep_draining(self) -> None:
        """Empties the rings, in a thread of its own. Each wake-up costs the target a little."""
        # An import's locks can fill the ring of stacks in a few hundredths of a second.
        floods = self.header.level == Level.LOCKS and not self.header.max_overhead
        drained = 0
        try:
            while not self._stopping.wait(self._drain_pause_s):
                fast = self._source.limit_overhead() or floods
                self._drain_pause_s = _FAST_DRAIN_EVERY_S if fast else _DRAIN_EVERY_NS / 1e9
                self._stacks.drain()
                if self._stops:
                    self._stops.tick()
                now = time.monotonic_ns()
                if now - drained >= _DRAIN_EVERY_NS:
                    drained = now
                    self._events.drain()
        except BaseException as error:  # for `step` to raise
            self._drain_failure = error

    def take_snapshots(self) -> None:
        """Writes what every process is doing now, with its stacks. That takes up to half a second."""
        self._snapshots.take_last(with_stacks=True)

    def before_signal(self, number: int, received: int | None) -> Telling:
        """Takes snapshots, since a signal ends a hang. We `received` it then, or are about to send it."""
        assert self.job
        began = received or time.monotonic_ns()
        if self._stopping.is_set():
            return Telling(number, began, [])
        # A signal for the whole job may have ended some of it before we noticed ours.
        since = began - SAME_SIGNAL_NS if received else began
        is_told = received is not None and self.job.was_sent(number, received)
        self._snapshots.take_last()
        images = [i for i in self._tree.images.values() if i.pid and (i.record.end or since) >= since]
        return Telling(number, began if is_told else time.monotonic_ns(), images)

    def finish(self, progress: Callable[[int], None] | None = None) -> int:
        """Takes the probes off, and writes what is left. Returns the time at which the recording ended."""
        if self._hold and self.job:
            self._inspect_held(self._hold, self.job)
            self._stop_holding()
        self._snapshots.take_last()
        self._stop_probing()
        end = time.monotonic_ns()
        self._events.drain()
        self._events.write(everything=True)
        self._note_commands_exit()
        if self._stops:
            self._stops.look()
        self._stacks.finish(lambda: bool(self._tree.living) or self._is_interrupted(), progress)
        if not self.ready:
            raise self._prober.error or self._saw_no_python()
        return max(end, self._events.written_until)

    def _saw_no_python(self) -> TargetError:
        name = self.options.command[0]
        if self._tree.living or (self.job and self.job.is_ending):
            return TargetError(
                f"{name} had run no Python yet when the recording ended.", "Give it more time."
            )
        return TargetError(
            f"{name} ran no Python, so there was nothing to record.",
            "Give a command that starts a CPython interpreter.",
        )

    def stop_tracing(self) -> None:
        """Takes the probes off after a failure, and holds no program. Only `step_untraced` may follow."""
        with ExitStack() as steps:  # each is taken even if another fails
            steps.callback(self._tree.close_files)
            steps.callback(self._stop_probing)
            steps.callback(self._source.stop_events)
            self._stop_holding()

    def step_untraced(self) -> None:
        time.sleep(_UNTRACED_STEP_S)
        if self.job:
            self.job.step()

    def _stop_holding(self) -> None:
        if self._hold:
            self._hold.stop()

    def _stop_probing(self) -> None:
        if not self._stopping.is_set():
            self._stopping.set()
            self._drainer.join()
            self._prober.stop(list(self._tree.living.values()), time.monotonic_ns())

    def _reap(self, launch: Launch) -> None:
        self.exit_code = launch.close(wait=self._command_has_ended)
