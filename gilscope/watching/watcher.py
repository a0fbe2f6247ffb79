"""Saves the flight recording at each new finding and on request, and logs a line for each."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..analysis.findings import Finding, is_hang
from ..analysis.findings.selection import Selection
from ..analysis.report import Report
from ..analysis.words import listed, safe
from ..base.errors import GilscopeError
from ..session import SessionListener
from ..signals import Received
from ..tracer.recording.recorder import Recorder
from .folder import Folder

if TYPE_CHECKING:
    from .metrics import Metrics

_CATCH_UP_S = 5.0  # at most, before a trace is saved, so that it has the stacks and the events of the moment
_LEAST_PAUSE_S = 10.0  # between two traces of findings. Those that come meanwhile share the next one.
_TIDY_EVERY_S = 10.0
_MAX_REMEMBERED = 100_000  # ids of findings


class Watcher(SessionListener):
    """Listens to a recording. Set `save_copy` before that runs."""

    save_copy: Callable[[Path, str], None]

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
        self._known: dict[str, None] = {}  # the ids that have been saved, the oldest first
        self._unsaved: list[Finding] = []
        self._found_at = self._requested_at = self._tidy_at = self._not_before = 0.0
        self._has_started = False

    def on_step(self, recorder: Recorder) -> None:
        now = time.monotonic()
        if recorder.ready and not self._has_started:
            self._has_started = True
            pids = listed(map(str, recorder.options.pids))
            log(f"watching {pids}, and recording to {self._folder.flight}. SIGUSR1 saves a trace.")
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
        for finding in filter(self._save_on.matches, report.findings):
            if finding.id in self._known:
                continue
            self._known[finding.id] = None
            if len(self._known) > _MAX_REMEMBERED:
                del self._known[next(iter(self._known))]
            if earlier := self._folder.saved_for(finding.id):  # by an earlier `watch`
                log(f"{_title(finding)} is in {earlier} already: {finding.summary}")
                continue
            if not self._unsaved:
                self._found_at = time.monotonic()
            self._unsaved.append(finding)

    def on_end(self) -> None:
        """Saves what was still waiting when the recording ended."""
        if self._requested_at:
            self._save_request()
        if self._unsaved:
            self._save_findings()

    def _save_request(self) -> None:
        self._requested_at = 0
        log(f"SIGUSR1: {self._save('SIGUSR1')}")

    def _save_findings(self) -> None:
        findings = sorted(self._unsaved, key=lambda finding: (finding.rank, is_hang(finding)), reverse=True)
        self._unsaved = []
        self._not_before = time.monotonic() + self._pause_s
        outcome = self._save(findings[0].id)
        for finding in findings:
            log(f"{_title(finding)}, {outcome}: {finding.summary}")

    def _save(self, reason: str) -> str:
        """Saves a trace, and returns words for how that went. A failure doesn't end the watching."""
        path = self._folder.new_path(reason)
        try:
            self.save_copy(path, reason)
        except GilscopeError as error:
            return f"not saved ({error.cause})"
        if self._metrics:
            self._metrics.count_saved()
        self._make_room()
        return f"saved in {path}"

    def _make_room(self) -> None:
        try:
            for path in self._folder.make_room():
                log(f"removed {path}, to keep to --max-size")
        except GilscopeError as error:
            log(error.cause)


def _title(finding: Finding) -> str:
    return f"{finding.severity} {finding.id}"


def log(text: str) -> None:
    with suppress(GilscopeError):  # Whatever becomes of the log, the watching goes on.
        sys.stderr.write(f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} gilscope: {safe(text)}\n")
        sys.stderr.flush()
