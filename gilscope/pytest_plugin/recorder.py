"""Runs as the process that records a pytest. It gives pytest the findings, and ends the deadlocks."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from .. import signals
from ..analysis.findings import Finding, is_hang, selection, suppress
from ..analysis.report import Report
from ..analysis.views.sections import watched
from ..analysis.words import counted, safe
from ..base.errors import GilscopeError
from ..base.sudo import give_to_invoking_user
from ..session import Session, SessionListener
from ..tracefile.records import KillReason
from ..tracer.options import Options
from ..tracer.process import procfs
from ..tracer.recording.job import Job
from ..tracer.recording.recorder import Recorder
from . import mailbox
from .mailbox import Mailbox
from .results import add_to_junit, as_text, load_about_tests, tests_of

_CATCH_UP_S = 30.0  # at most, after the tests, for their last events and stacks to be written
_SIGNAL_EVERY_S = 0.5
_ANSWER_TIMEOUT_S = 2.0  # A process that has not handled the signal by then can run no Python.
_FINISH_TIMEOUT_S = 30.0  # for one that has, to finish
_MAX_LISTED = 10
_LEFT_RUNNING = (
    "this looks like a hang, but code that still runs could end it, so the tests are left running."
)


@dataclass
class _Deadlocked:
    """A process that has a deadlock, and that is told so until it has ended."""

    finding_id: str
    since: float
    heard: float
    next_signal: float = 0
    has_failed_a_test: bool = False


class _TestsListener(SessionListener):
    def __init__(self, request: dict[str, Any], box: Mailbox, path: Path) -> None:
        self._mailbox, self._path, self._keeps_trace = box, path, bool(request["output"])
        self._fail_on = selection.parse(request["fail_on"], "--gilscope-fail-on")
        self.suppressions = suppress.load(request["suppress"]) if request["suppress"] else None
        self.reported: set[str] | None = None  # the names of the failures, once pytest has been answered
        self._deadlocked: dict[int, _Deadlocked] = {}  # by pid
        self._doubted: set[str] = set()  # the ids of findings
        self._tests_ended: float | None = None
        self.session: Session

    @property
    def has_stopped_tests(self) -> bool:
        return bool(self._deadlocked)

    def on_findings(self, report: Report) -> None:
        for finding in (each for each in report.findings if is_hang(each) and each.severity == "error"):
            if finding.doubtful_for_ns is not None:
                self._tell_of_doubt(report, finding)
                continue
            pids = [report.run.processes[process].pid for process in finding.processes]
            listening = [pid for pid in pids if self._mailbox.get(mailbox.LISTENS.format(pid))]
            if not listening and (job := self.session.recorder.job):  # a test's own subprocess
                job.kill(pids, KillReason.HUNG)
            for pid in set(listening) - self._deadlocked.keys():
                self._mailbox.put(mailbox.DEADLOCK.format(pid), as_text(report, finding))
                self._deadlocked[pid] = _Deadlocked(finding.id, time.monotonic(), time.monotonic())

    def _tell_of_doubt(self, report: Report, finding: Finding) -> None:
        """Prints a hang that may yet end, once. If it doesn't, the log still says what the tests wait for."""
        if finding.id not in self._doubted:
            self._doubted.add(finding.id)
            print(f"\ngilscope: {_LEFT_RUNNING}\n{as_text(report, finding)}", file=sys.stderr, flush=True)

    def on_step(self, recorder: Recorder) -> None:
        assert recorder.job
        now = time.monotonic()
        if not recorder.job.root_runs() and not recorder.job.is_ending:
            self.session.stop()  # What the tests have left running is theirs.
        self._tell_of_deadlocks(recorder.job, now)
        if self._tests_ended is None and self._mailbox.get(mailbox.TESTS_ENDED):
            self._tests_ended = time.monotonic()
        if (
            self._tests_ended
            and self.reported is None
            and recorder.is_ready_to_copy(self._tests_ended, _CATCH_UP_S)
        ):
            self._answer()

    def on_failure(self, error: Exception) -> None:
        self._mailbox.put(mailbox.FINDINGS, {"summary": [], "failures": {"recording": f"gilscope: {error}"}})

    def _tell_of_deadlocks(self, job: Job, now: float) -> None:
        for pid, state in self._deadlocked.items():
            if (has_failed := self._mailbox.take(mailbox.HEARD.format(pid))) is not None:
                state.heard, state.has_failed_a_test = now, has_failed
            if now - state.heard > _ANSWER_TIMEOUT_S or now - state.since > _FINISH_TIMEOUT_S:
                job.kill([pid], KillReason.HUNG)
            elif now >= state.next_signal:
                state.next_signal = now + _SIGNAL_EVERY_S
                job.send(pid, mailbox.DEADLOCK_SIGNAL)

    def _answer(self) -> None:
        copy = self._mailbox.folder / "so-far.gilscope"
        self.session.save_copy(copy, "tests ended")
        report = load_about_tests(copy, self.suppressions)
        copy.unlink()
        failures = self.failures(report)
        self.reported = set(failures)
        told = {each.finding_id for each in self._deadlocked.values() if each.has_failed_a_test}
        untold = {name: text for name, text in failures.items() if name not in told}
        self._mailbox.put(mailbox.FINDINGS, {"failures": untold, "summary": self._summary(report, failures)})
        for state in self._deadlocked.values():  # The time of the analysis is not held against them.
            state.since = state.heard = time.monotonic()

    def failures(self, report: Report) -> dict[str, str]:
        """Returns the text of each reason to fail the run, by its name."""
        found = {each.id: as_text(report, each) for each in report.findings if self._fail_on.matches(each)}
        others = [finding for finding in report.findings if finding.id not in found]
        if doubts := self._fail_on.failures(report.run, others):
            found["incomplete"] = "gilscope may have missed a finding:\n" + "\n".join(doubts)
        return found

    def _summary(self, report: Report, failures: dict[str, str]) -> list[str]:
        serious = [finding for finding in report.findings if finding.severity != "info"]
        lines = [
            f"{each.severity} {each.id}{tests_of(each)}: {each.summary}" for each in serious[:_MAX_LISTED]
        ]
        lines += [f"And {len(serious) - _MAX_LISTED:,} more."] * (len(serious) > _MAX_LISTED)
        lines = lines or [f"No errors or warnings in {watched.subject(report.run)}."]
        lines += [f"{counted(len(report.suppressed), 'finding')} suppressed."] * bool(report.suppressed)
        lines += report.unmatched_rules().as_warnings()
        if failures or self._keeps_trace:
            lines.append(f"For the whole report: gilscope report {self._path}")
        return list(map(safe, lines))


def _record(request: dict[str, Any], box: Mailbox, path: Path) -> tuple[int, bool]:
    """Runs the tests. Returns the exit status, and whether gilscope has failed them."""
    environment = {**procfs.own_first_environment(), mailbox.VARIABLE: str(box.folder)}
    options = Options(command=request["command"], environment=environment, ignored_signals=signals.ignored())
    listener = _TestsListener(request, box, path)
    with signals.catching(signals.PASSED_ON) as received:
        listener.session = Session(
            options,
            path,
            overwrite=True,
            listener=listener,
            suppressions=listener.suppressions,
            received=received,
        )
        exit_code = listener.session.run().exit_code or 0
    # A bug at the exit shows only now, and so does all that a pytest which was killed could not report.
    failures = listener.failures(load_about_tests(path, listener.suppressions))
    if late := {name: text for name, text in failures.items() if name not in (listener.reported or ())}:
        when = (
            "pytest ended before it could report this" if listener.reported is None else "found at the exit"
        )
        for name, text in late.items():
            print(f"\nFAILED gilscope::{name} ({when}) - {text}")
        print(f"For the whole report: gilscope report {path}")
        if request["junit"]:
            add_to_junit(
                Path(os.path.expandvars(request["junit"])).expanduser(), late, listener.reported is None
            )
    is_our_stop = listener.has_stopped_tests and exit_code == pytest.ExitCode.INTERRUPTED  # as xdist takes it
    if failures and (exit_code <= 0 or is_our_stop):
        return pytest.ExitCode.TESTS_FAILED, True
    return exit_code if exit_code >= 0 else 128 - exit_code, bool(failures)


def main(request: dict[str, Any]) -> None:
    folder, keeps_folder = Path(tempfile.mkdtemp(prefix="gilscope-")), False
    give_to_invoking_user(os.open(folder, os.O_RDONLY), None)
    box = Mailbox(folder)
    box.put(mailbox.RECORDER, os.getpid())
    try:
        status, has_failed = _record(
            request, box, Path(request["output"] or folder / "tests.gilscope").absolute()
        )
        keeps_folder = has_failed and not request["output"]
    except GilscopeError as error:
        print("gilscope:", "\n".join(map(safe, str(error).split("\n"))), file=sys.stderr)
        status = pytest.ExitCode.USAGE_ERROR
    finally:
        box.take(mailbox.RECORDER)
        if not keeps_folder:
            shutil.rmtree(folder)
    sys.exit(int(status))
