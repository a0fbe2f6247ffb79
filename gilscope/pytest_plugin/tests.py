"""The plugin inside the recorded pytest. It labels each test, and reports findings as tests that failed."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from time import monotonic, sleep  # as they are now, since tests may replace those in `time`
from typing import Any, Literal

import pytest

from ..labels import label
from . import mailbox
from .mailbox import Mailbox

_POLL_S = 0.05
_TEARDOWN_PATIENCE_S = 5.0  # after a deadlock, before a fixture's teardown is taken to be stuck too
_WHY_STOPPED = "gilscope has found a deadlock, behind which later tests could hang"
_PHASES: tuple[Literal["setup", "call", "teardown"], ...] = ("setup", "call", "teardown")


class RecordedTests:
    """Is registered in the pytest that the recorder has started, and in each of xdist's workers."""

    def __init__(self, config: pytest.Config, box: Mailbox) -> None:
        self._config, self._mailbox, self._pid = config, box, os.getpid()
        self._reports_findings = box.get(mailbox.RECORDER) == os.getppid()
        self._session: pytest.Session | None = None
        self._may_interrupt_from: float | None = None  # the time, while code of the tests' own runs
        self._is_deadlocked = self._has_failed_for_it = False
        self._summary: list[str] = []
        if threading.current_thread() is threading.main_thread():
            signal.signal(mailbox.DEADLOCK_SIGNAL, self._on_deadlock)
            box.put(mailbox.LISTENS.format(self._pid))

    def _on_deadlock(self, *_: object) -> None:
        """Is called again and again once this process has a deadlock, since cleaning up may block too."""
        __tracebackhide__ = True
        self._is_deadlocked = True
        fails = self._may_interrupt_from is not None and monotonic() >= self._may_interrupt_from
        self._has_failed_for_it |= fails
        self._mailbox.put(mailbox.HEARD.format(self._pid), self._has_failed_for_it)
        if fails and self._session:
            self._session.shouldfail = _WHY_STOPPED
            raise pytest.fail.Exception(
                self._mailbox.get(mailbox.DEADLOCK.format(self._pid)), False
            ) from None

    @contextmanager
    def _interruptible(self, after_s: float = 0) -> Iterator[None]:
        self._may_interrupt_from = monotonic() + after_s
        try:
            yield
        finally:
            self._may_interrupt_from = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self) -> None:
        """Stops xdist once a worker has been killed for a deadlock. It may give the same test to the next."""
        controller: Any = self._config.pluginmanager.getplugin("dsession")
        if any(self._mailbox.folder.glob(mailbox.DEADLOCK.format("*"))):
            controller.shouldstop = _WHY_STOPPED

    def pytest_report_header(self) -> str:
        return "gilscope: recording the tests"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None]:
        with label(f"the collection of {collector.nodeid or 'the tests'}"), self._interruptible():
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None]:
        with label(item.nodeid):
            yield

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        with self._interruptible():
            yield

    pytest_runtest_call = pytest_runtest_setup

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        with self._interruptible(_TEARDOWN_PATIENCE_S * self._has_failed_for_it):
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None]:
        yield
        if self._reports_findings and (answer := self._ask_for_findings()):
            self._summary = answer["summary"]
            session.testscollected += len(answer["failures"])  # so that the progress ends at 100%
            for name, text in answer["failures"].items():
                self._report_failure(name, text)

    def _ask_for_findings(self) -> Any:
        self._mailbox.put(mailbox.TESTS_ENDED)
        while (answer := self._mailbox.get(mailbox.FINDINGS)) is None:
            if os.getppid() != self._mailbox.get(mailbox.RECORDER):
                return {"summary": [], "failures": {"recording": "gilscope's recorder has ended or failed."}}
            sleep(_POLL_S)
        return answer

    def _report_failure(self, name: str, text: str) -> None:
        """Reports a test of that name, so that it is in the summary, the JUnit XML and the exit status."""
        hook, nodeid, location = self._config.hook, f"gilscope::{name}", ("gilscope", None, name)
        hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
        for when in _PHASES:
            fails = when == "call"
            report = pytest.TestReport(
                nodeid, location, {}, "failed" if fails else "passed", text if fails else None, when
            )
            report.start = report.stop = time.time()
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary:
            terminalreporter.section("gilscope")
        for line in self._summary:
            terminalreporter.write_line(line)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._is_deadlocked and os.getpid() == self._pid:  # Python's exit would wait for those threads.
            self._config.add_cleanup(self._exit)

    def _exit(self) -> None:
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        os._exit(int(self._session.exitstatus if self._session else 0) or pytest.ExitCode.TESTS_FAILED)
