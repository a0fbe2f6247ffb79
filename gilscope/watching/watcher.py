"""Saves the flight recording at each new finding and on request, and logs a line for each."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..analysis.findings import Finding, is_hang
from ..analysis.findings.selection import Selection
from ..analysis.findings.suppress import Suppressions
from ..analysis.report import Report
from ..analysis.words import listed, safe
from ..base.errors import GilscopeError
from ..session import SessionListener
from ..signals import Received
from ..tracer.recording.recorder import Recorder
from .folder import Folder
from .session import LastingSession

if TYPE_CHECKING:
    from .metrics import Metrics

_CATCH_UP_S = 5.0  # at most, before a trace is saved, so that it has the stacks and the events of the moment
_LEAST_PAUSE_S = 10.0  # between two traces of findings. Those that come meanwhile share the next one.
_TIDY_EVERY_S = 10.0
_MAX_REMEMBERED = 100_000  # ids of findings

_Progress = tuple[int | None, int, int | None]  # of a finding. It changes as that goes on or recurs.


class Watcher(SessionListener):
    """Listens to a recording. Set `session` before that runs."""

    session: LastingSession

    def __init__(
        self,
        folder: Folder,
        save_on: Selection,
        received: Sequence[Received],
        keep_last_s: float,
        metrics: Metrics | None,
    ) -> None:
        self._folder, self._save_on, self._metrics = folder, save_on, metrics
        self._received, self._signals_handled = received, 0
        self._pause_s = min(_LEAST_PAUSE_S, keep_last_s / 2)
        self._keep_last_s = keep_last_s
        # By id, the oldest first: the findings that have been saved or wait for that; those that are in no
        # trace; and those that the log calls not saved.
        self._known: dict[str, _Progress] = {}
        self._missed: dict[str, _Progress] = {}
        self._said_unsaved: dict[str, _Progress] = {}
        self._unmatched_rules: Suppressions | None = None
        self._trouble: str | None = None  # with the folder or the flight recording, as it was last logged
        self._lacks_reading = False  # The flight recording began after the present reading's period did.
        self._unsaved: list[Finding] = []
        self._found_at = self._requested_at = self._tidy_at = self._not_before = self._repair_at = 0.0
        self._has_started = False

    def on_step(self, recorder: Recorder) -> None:
        now = time.monotonic()
        if recorder.ready and not self._has_started:
            self._has_started = True
            pids = listed(map(str, recorder.options.pids))
            log(f"watching {pids}, and recording to {self._folder.flight}. SIGUSR1 saves a trace.")
        self._look_after_recording(now)
        new, self._signals_handled = self._received[self._signals_handled :], len(self._received)
        if any(each.number == signal.SIGUSR1 for each in new) and not self._requested_at:
            recorder.take_snapshots()
            self._requested_at = time.monotonic()
        if self._requested_at and recorder.is_ready_to_copy(self._requested_at, _CATCH_UP_S):
            self._save_request()
        if (
            self._unsaved
            and self._not_before <= now
            and recorder.is_ready_to_copy(self._found_at, _CATCH_UP_S)
        ):
            self._save_findings()
        if self._tidy_at <= now:
            self._tidy_at = now + _TIDY_EVERY_S
            self._make_room()
        if self._metrics:
            self._metrics.set_totals(recorder.events, recorder.lost)

    def on_findings(self, report: Report) -> None:
        if self._metrics:
            self._metrics.add(report)
        self._unmatched_rules = (self._unmatched_rules or report.suppressions).unmatched(report.suppressed)
        lacks_reading, self._lacks_reading = self._lacks_reading, False
        for finding in filter(self._save_on.matches, report.findings):
            if self._is_over(finding):
                continue
            is_known = finding.id in self._known
            _remember(self._known, finding)
            if is_known:
                continue
            if earlier := self._folder.saved_for(finding.id):  # by an earlier `watch`
                log(f"{_title(finding)} is in {earlier} already: {finding.summary}")
            elif lacks_reading or self.session.interruption:
                self._give_up([finding], self.session.interruption or "The recording was interrupted.")
            else:
                if not self._unsaved:
                    self._found_at = time.monotonic()
                self._unsaved.append(finding)

    def on_end(self) -> None:
        """Saves what was still waiting when the recording ended."""
        if self._requested_at:
            self._save_request()
        if self._unsaved:
            self._save_findings()
        for warning in self._unmatched_rules.as_warnings() if self._unmatched_rules else ():
            log(warning)

    def _is_over(self, finding: Finding) -> bool:
        """Returns whether a missed finding is only remembered, so that a new trace might not show it."""
        is_retained = is_hang(finding) or bool(finding.cycle)
        return not is_retained and self._missed.get(finding.id) == _progress(finding)

    def _look_after_recording(self, now: float) -> None:
        """Makes the folder again if it is gone, and starts the flight recording again if it has stopped."""
        is_gone, interruption = self._folder.is_gone(), self.session.interruption
        if interruption:
            self._give_up(self._unsaved, interruption)
            self._unsaved = []
            if not self._trouble and not is_gone:
                self._note_trouble(interruption, now)
        if not (is_gone or interruption or self._trouble) or now < self._repair_at:
            return
        try:
            if is_gone:
                self._folder.make_again()
                log(f"{self._folder.path} was removed or moved, with its traces. It has been made again.")
                self._missed |= self._known
                self._known = {finding.id: _progress(finding) for finding in self._unsaved}
        except GilscopeError as error:
            self._note_trouble(error.cause, now)
            return
        self.session.reopen()
        if self.session.interruption:
            self._note_trouble(self.session.interruption, now)
        elif self._trouble or interruption:
            self._trouble, self._lacks_reading = None, bool(interruption)
            log(f"recording to {self._folder.flight} again{', from now on' * bool(interruption)}")

    def _note_trouble(self, cause: str, now: float) -> None:
        self._repair_at = now + self._pause_s
        if cause != self._trouble:
            log(f"{cause} No trace can be saved for now. Findings are still logged.")
        self._trouble = cause

    def _save_request(self) -> None:
        self._requested_at = 0
        try:
            log(f"SIGUSR1: saved in {self._save('SIGUSR1')}")
        except GilscopeError as error:
            log(f"SIGUSR1: not saved ({error.cause})")

    def _save_findings(self) -> None:
        """Saves one trace for the findings that wait. If that fails, they wait while it may yet work."""
        findings = sorted(self._unsaved, key=lambda finding: (finding.rank, is_hang(finding)), reverse=True)
        self._not_before = time.monotonic() + self._pause_s
        try:
            path = self._save(findings[0].id)
        except GilscopeError as error:
            if self._not_before < self._found_at + self._keep_last_s:
                self._say_unsaved(findings, error.cause)
                return
            self._give_up(findings, error.cause)
        else:
            for finding in findings:
                log(f"{_title(finding)}, saved in {path}: {finding.summary}")
        self._unsaved = []

    def _give_up(self, findings: Sequence[Finding], cause: str) -> None:
        """Leaves these findings to be saved if they go on or recur."""
        self._say_unsaved(findings, cause)
        for finding in findings:
            self._known.pop(finding.id, None)
            _remember(self._missed, finding)

    def _say_unsaved(self, findings: Sequence[Finding], cause: str) -> None:
        for finding in findings:
            if finding.id not in self._said_unsaved:
                _remember(self._said_unsaved, finding)
                log(f"{_title(finding)}, not saved ({cause}): {finding.summary}")

    def _save(self, reason: str) -> Path:
        path = self._folder.new_path(reason)
        self.session.save_copy(path, reason)
        if self._metrics:
            self._metrics.count_saved()
        self._make_room()
        return path

    def _make_room(self) -> None:
        try:
            for path in self._folder.make_room():
                log(f"removed {path}, to keep to --max-size")
        except GilscopeError as error:
            log(error.cause)


def _title(finding: Finding) -> str:
    return f"{finding.severity} {finding.id}"


def _progress(finding: Finding) -> _Progress:
    return finding.time, finding.count, finding.cost_ns


def _remember(ids: dict[str, _Progress], finding: Finding) -> None:
    ids[finding.id] = _progress(finding)
    while len(ids) > _MAX_REMEMBERED:
        del ids[next(iter(ids))]


def log(text: str) -> None:
    """Writes a line past the stream's buffer, so that a log on a full disk goes on once there is room."""
    line = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} gilscope: {safe(text)}\n"
    with suppress(OSError):
        os.write(sys.stderr.fileno(), line.encode(sys.stderr.encoding, "backslashreplace"))
