"""Runs one recording to a file, for the commands and for the Python API."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from . import signals
from .base import output
from .base.errors import GilscopeError
from .base.transaction import Transaction
from .live_findings import LiveFindings, check_period, with_deadlocked_gil
from .terminal import restoring_modes
from .tracefile.recording import Sink, Tee
from .tracefile.records import End, Header
from .tracefile.writer import TraceWriter
from .tracer.options import Options
from .tracer.recording.endings import Telling
from .tracer.recording.job import SAME_SIGNAL_NS, Addressee, Job
from .tracer.recording.recorder import Recorder

if TYPE_CHECKING:
    from .analysis.findings import Finding
    from .analysis.findings.selection import Selection
    from .analysis.findings.suppress import Suppressions
    from .analysis.report import Report

_FLUSH_EVERY_S = 0.4


@dataclass(frozen=True)
class Outcome:
    """How a recording ended."""

    reason: str  # "exited", "duration", the name of a signal, or the kind of a finding
    exit_code: int | None  # of a launched command, or minus its signal
    ended_command: bool  # --duration or --stop-on ended it
    shortfall: GilscopeError | None  # why some processes were traced less than was asked


class SessionListener:
    """Is told how a recording goes. This base class does nothing with it."""

    def on_step(self, recorder: Recorder) -> None:
        """Is called at least ten times a second."""

    def on_findings(self, report: Report) -> None:
        """Is given the findings so far, which may include earlier ones."""

    def on_ending(self, reason: str) -> None:
        """Is called once, as the launched command is told to end."""

    def on_shared_signal(self, name: str) -> None:
        """Is called when the launched command has got a signal beside gilscope, and is left to handle it."""

    def on_failure(self, error: Exception) -> None:
        """Is called if the recording has failed, and the launched command runs on without it."""

    def on_naming(self, stacks: int) -> None:
        """Is called after the recording has ended, while so many stacks are still to be given names."""

    def on_end(self) -> None:
        """Is called last, once the trace is whole."""


class Session:
    """One recording to a file, from its start to the end of the command that it launched."""

    def __init__(
        self,
        options: Options,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        listener: SessionListener | None = None,
        stop_on: Selection | None = None,
        suppressions: Suppressions | None = None,
        received: Sequence[signals.Received] = (),
        read_every_s: float | None = None,
    ) -> None:
        """Prepares a recording. `received` is a list to which the caller's handlers add signals.

        With `read_every_s`, the listener gets figures and findings of every kind that often, and at the end.
        """
        if bool(options.command) == bool(options.pids):
            raise GilscopeError(
                "Name either processes or a command to record.",
                "For example: gilscope record -p 1234, or: gilscope record -- python train.py",
            )
        options = replace(options, trace_path=str(Path(path).absolute()))
        self.recorder = Recorder(options, self._open, self._is_interrupted)
        self.reason: str | None = None  # why it is ending, once it is
        self._path, self._overwrite = Path(path), overwrite
        self._listener = listener or SessionListener()
        self._stop_on, self._suppressions = stop_on, suppressions
        self._read_every_s = read_every_s
        self._received, self._signals_handled = received, 0
        self._last_received: dict[int, int] = {}
        self._files = ExitStack()
        self._ended_command = self._is_stopped = self._was_hung = False
        self._signals_ignored = 0  # of those that end a recording, how many were not meant for gilscope

    def run(self) -> Outcome:
        """Records until the end. If no interpreter was ever probed, this raises and leaves no file.

        If the recording fails, a launched command runs on to its own end before the error is raised.
        """
        recorder = self.recorder
        with restoring_modes(recorder.was_cut_short), self._files, recorder:
            self._started = time.monotonic()
            try:
                self._record()
            except BaseException as error:
                self._wait_for_command_after(error)
                raise
        return Outcome(
            reason=self._final_reason(),
            exit_code=recorder.exit_code,
            ended_command=self._ended_command,
            shortfall=recorder.shortfall,
        )

    def save_copy(self, path: Path, reason: str) -> None:
        """Writes what has been recorded so far as a whole trace. It is for the listener to call."""
        with Transaction() as files, files.create(path) as copy, output.writing(path):
            self._writer.copy(copy, reason)

    def stop(self) -> None:
        """Ends the recording, and leaves all the processes running."""
        self._is_stopped = True

    def _is_interrupted(self) -> bool:
        return sum(number in signals.ENDING for number, _ in self._received) > self._signals_ignored

    def _final_reason(self) -> str:
        obeyed = self.recorder.obeyed_signal
        return signal.Signals(obeyed).name if obeyed else self.reason or "exited"

    def _open(self, header: Header) -> Sink:
        keep_last = self.recorder.options.keep_last
        file = self._files.enter_context(output.create(self._path, overwrite=self._overwrite))
        self._files.callback(self._remove_if_unused, file)
        self._writer = TraceWriter(file, header, None if keep_last is None else int(keep_last * 1e9))
        stall_s, read_every_s = self.recorder.options.stall, self._read_every_s or check_period(self._stop_on)
        self._findings = LiveFindings(header, self._suppressions, stall_s, read_every_s)
        return Tee(self._writer, self._findings.sink)

    def _remove_if_unused(self, file: output.Output) -> None:
        path = self._path
        with suppress(OSError):
            ours = path.is_file() and os.path.samestat(path.lstat(), os.fstat(file.fileno()))
            if ours and not self.recorder.ready:
                path.unlink()

    def _record(self) -> None:
        recorder = self.recorder
        flushed, was_ready, running = time.monotonic(), False, True
        while True:
            now = time.monotonic()
            if recorder.ready and not was_ready:
                self._started, was_ready = now, True
            self._listener.on_step(recorder)
            self._obey_signals_and_duration()
            self._obey_findings()
            if not running or self._is_stopped or (self.reason and not recorder.job):
                break
            if now - flushed >= _FLUSH_EVERY_S:
                flushed = now
                self._writer.flush()
            running = recorder.step()
        end = End(recorder.finish(self._listener.on_naming), self._final_reason())
        self._writer.close(end)
        if self._read_every_s:  # a crash or a teardown bug shows only in the last events
            self._findings.sink.add(end)
            self._listener.on_findings(self._findings.read())
        self._listener.on_end()

    def _wait_for_command_after(self, error: BaseException) -> None:
        """Stops tracing, keeps what can be kept, and stays until a launched command has ended."""
        recorder = self.recorder
        # Whatever has failed may fail again, and must not keep us from the command.
        for salvage in (recorder.stop_tracing, self._writer.flush):
            with suppress(Exception):
                salvage()
        if not isinstance(error, Exception):  # our caller is on its way out, as after sys.exit in a handler
            self._end(type(error).__name__)
        elif (job := recorder.job) and job.runs() and job.root not in job.killed:  # dying takes a moment
            with suppress(Exception):
                self._listener.on_failure(error)
        while recorder.job and recorder.job.runs():
            self._obey_signals_and_duration()
            recorder.step_untraced()

    def _obey_signals_and_duration(self) -> None:
        job = self.recorder.job
        for number, when in self._received[self._signals_handled :]:
            self._signals_handled += 1
            if when - self._last_received.get(number, 0) < SAME_SIGNAL_NS:
                # `timeout` signals its child and then its group, and sudo may add a copy.
                self._signals_ignored += number in signals.ENDING
                if job and number in signals.ENDING:
                    job.addressee(number, when)  # or its sighting would pass for that of the next
                continue
            self._last_received[number] = when
            if job and number in signals.ENDING:
                self._obey_signal(job, number, when)
            elif job:
                job.pass_on(number, when)
            elif number in signals.ENDING:
                self._end(number.name)
        duration = self.recorder.options.duration
        if duration is not None and time.monotonic() - self._started >= duration:
            self._end("duration")

    def _obey_signal(self, job: Job, number: signal.Signals, when: int) -> None:
        """Ends the job only if gilscope itself has been asked to."""
        telling = None
        try:
            if not self.reason and not job.is_own_signal(number, when):
                telling = self.recorder.before_signal(number, when)
        finally:  # if that has failed, the signal still counts
            addressee = job.addressee(number, when)
            if addressee == Addressee.GILSCOPE and not self.reason:
                self._tell(job, number.name, telling or Telling(number, when, []), when)
            elif addressee == Addressee.NOBODY or not self.reason:
                self._signals_ignored += 1
            elif number == signal.SIGINT:
                job.cut_grace_short()
            else:
                job.pass_on(number, when)
        if addressee == Addressee.JOB and telling:
            if telling.images:  # so the recording goes on, and its snapshots may show a deadlock
                self._obey_findings()
            self.recorder.shared_signals.add(replace(telling, was_hung=self._was_hung))
            job.end_deadlocked(when)
            self._listener.on_shared_signal(number.name)

    def _obey_findings(self) -> None:
        if report := self._findings.check(self.recorder.snapshots):
            if job := self.recorder.job:
                job.deadlocked |= with_deadlocked_gil(report)
                self._was_hung = any(finding.job_state == "hung" for finding in report.findings)
            self._listener.on_findings(report)
            if finding := next(filter(self._stops_at, report.findings), None):
                self._end(finding.kind)

    def _stops_at(self, finding: Finding) -> bool:
        """Whether --stop-on matches. To end a launched command takes more than to end only a recording."""
        if self._stop_on and self.recorder.job:
            return self._stop_on.ends_job(finding, self.recorder.options.stall)
        return self._stop_on is not None and self._stop_on.matches(finding)

    def _end(self, reason: str) -> None:
        job = self.recorder.job
        if self.reason or not job:
            self.reason = self.reason or reason
            return
        self._ended_command = job.root_runs()
        telling = Telling(signal.SIGTERM, began := time.monotonic_ns(), [])
        try:
            telling = self.recorder.before_signal(signal.SIGTERM, None)
        finally:
            self._tell(job, reason, telling, began)

    def _tell(self, job: Job, reason: str, telling: Telling, began: int) -> None:
        self.reason = reason
        job.end(telling.signal, began)
        telling.write()
        self._listener.on_ending(reason)
