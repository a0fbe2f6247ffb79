"""What `gilscope record` says while it runs: the status line, and findings as they form."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..analysis.words import listed, safe
from ..base.errors import GilscopeError
from ..session import SessionListener
from ..terminal import has_terminal_to_itself
from ..tracer.options import Options
from ..tracer.recording.recorder import Recorder

if TYPE_CHECKING:
    from ..analysis.findings.selection import Selection
    from ..analysis.report import Report

_STATUS_EVERY_S = 0.2
_WORTH_TELLING_S = 0.5  # a shorter wait for the job needs no explanation
_LEFT_RUNNING = (
    "code that still runs could end that wait, so the command is left running. "
    "With --stop-on stall, it is ended once the wait has lasted for --stall."
)


class RecordMessages(SessionListener):
    """Tells the user what goes on. Where the job shares the terminal, it writes only whole, plain lines."""

    def __init__(self, options: Options, path: Path, stop_on: Selection | None) -> None:
        self._options, self._path, self._stop_on = options, path, stop_on
        self._has_status_line = not options.command and has_terminal_to_itself(options.pids)
        self._started: float | None = None
        self._shown = 0.0
        self._ending: tuple[float, str] | None = None  # since when, and why
        self._shared: tuple[float, str] | None = None  # when the command last got a signal too, and which
        self._root_ended: float | None = None
        self._said: set[str] = set()  # topics, and the ids of findings

    def on_step(self, recorder: Recorder) -> None:
        now = time.monotonic()
        if self._started is None and recorder.ready:
            self._started = now
            level = (recorder.header.level or self._options.level).name.lower()
            if refusal := recorder.ebpf_refusal:
                self._say("engine", f"using --engine preload, which sees less. {refusal.cause}")
            self._say("start", f"recording to {self._path} (level {level}); Ctrl-C ends it")
        if self._started is not None and now - self._shown > _STATUS_EVERY_S:
            self._shown = now
            self._status(f"{now - self._started:.1f} s  {recorder.events:,} events  {recorder.lost:,} lost")
        if recorder.shortfall:
            self._say("shortfall", f"{recorder.shortfall.cause} Some of the job runs on without probes.")
        if self._ending and now - self._ending[0] > _WORTH_TELLING_S:
            self._say_waiting(self._ending[1])
        elif not self._ending and (left := recorder.left_behind()):
            self._root_ended = self._root_ended or now
            if now - self._root_ended > _WORTH_TELLING_S:
                names = listed(f"{process.name} (pid {process.pid})" for process in left)
                text = f"the command has ended. Waiting for what it left running: {names}. Ctrl-C ends that."
                self._say("left behind", text)
        elif not self._ending and self._shared and now - self._shared[0] > _WORTH_TELLING_S:
            way_out = f"To end it, press Ctrl-\\ or run: kill {os.getpid()}"
            self._say("shared", f"the command got {self._shared[1]}, and still runs. {way_out}")

    def on_findings(self, report: Report) -> None:
        from ..analysis.views.text import print_finding

        for finding in report.findings:
            stop_on, options = self._stop_on, self._options
            matches = stop_on is not None and stop_on.matches(finding)
            if (matches or finding.kind == "deadlock") and finding.id not in self._said:
                self._said.add(finding.id)
                self._status()
                print_finding(report.run, finding, sys.stderr)
                if stop_on and matches and options.command and not stop_on.ends_job(finding, options.stall):
                    self._say("left running", _LEFT_RUNNING)

    def on_ending(self, reason: str) -> None:
        self._ending = time.monotonic(), reason
        if "failure" in self._said:  # no more steps will come
            self._say_waiting(reason)

    def on_shared_signal(self, name: str) -> None:
        self._shared = time.monotonic(), name

    def on_failure(self, error: Exception) -> None:
        cause = error.cause if isinstance(error, GilscopeError) else f"The recorder failed: {error!r}."
        self._say("failure", f"{cause} The command runs on untraced, and gilscope waits for it.")

    def on_naming(self, stacks: int) -> None:
        self._status(f"naming {stacks:,} stacks")

    def close(self) -> None:
        self._status()

    def _say_waiting(self, reason: str) -> None:
        grace = self._options.grace
        limit = f"up to {grace:g} s (--grace) " * bool(grace)
        key = "A second Ctrl-C" if reason == "SIGINT" else "Ctrl-C"
        self._say("waiting", f"waiting {limit}for the command to end. {key} ends it now.")

    def _say(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._status()
            sys.stderr.write(f"gilscope: {safe(text)}\n")

    def _status(self, text: str = "") -> None:
        if self._has_status_line:
            print(f"\x1b[K{text and f'gilscope: {text}'}", end="\r", file=sys.stderr, flush=True)
