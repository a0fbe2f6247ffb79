"""`gilscope record`: the status line, findings as they form, and the report at the end."""

from __future__ import annotations

import argparse
import itertools
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from .. import signals
from ..analysis.words import listed, safe
from ..base.errors import GilscopeError
from ..session import Observer, Session
from ..terminal import has_terminal_to_itself
from ..tracer.options import DEFAULT_GRACE_S, Options
from ..tracer.process import procfs
from ..tracer.recording.recorder import Recorder
from . import _flags, _reporting

if TYPE_CHECKING:
    from ..analysis.findings.selection import Selection
    from ..analysis.report import Report

_STATUS_EVERY_S = 0.2
_WORTH_TELLING_S = 0.5  # a shorter wait for the job needs no explanation
_ENDED_BY_US = 124


class _Messages(Observer):
    """Tells the user what goes on. Where the job shares the terminal, it writes only whole, plain lines."""

    def __init__(self, options: Options, path: Path, stop_on: Selection | None) -> None:
        self._options, self._path, self._stop_on = options, path, stop_on
        self._has_status_line = not options.command and has_terminal_to_itself(options.pids)
        self._started: float | None = None
        self._shown = 0.0
        self._ending: tuple[float, str] | None = None  # since when, and why
        self._root_ended: float | None = None
        self._said: set[str] = set()  # topics, and the ids of findings

    def step(self, recorder: Recorder) -> None:
        now = time.monotonic()
        if self._started is None and recorder.ready:
            self._started = now
            level = self._options.level.name.lower()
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

    def found(self, report: Report) -> None:
        from ..analysis.views.text import print_finding

        for finding in report.findings:
            wanted = finding.kind == "deadlock" or (self._stop_on and self._stop_on.matches(finding))
            if wanted and finding.id not in self._said:
                self._said.add(finding.id)
                self._status()
                print_finding(report.run, finding, sys.stderr)

    def ending(self, reason: str) -> None:
        self._ending = time.monotonic(), reason
        if "failure" in self._said:  # no more steps will come
            self._say_waiting(reason)

    def failed(self, error: Exception) -> None:
        cause = error.cause if isinstance(error, GilscopeError) else f"The recorder failed: {error!r}."
        self._say("failure", f"{cause} The command runs on untraced, and gilscope waits for it.")

    def naming(self, stacks: int) -> None:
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _flags.add_pids(parser, required=False)
    _flags.add_trace_output(parser, "the trace (default: run.gilscope, or the next free run-N.gilscope)")
    _flags.add_probing(parser)
    add("--keep-last", metavar="SECONDS", type=_flags.seconds, help="keep only the latest events")
    add("--stop-on", metavar="KIND", help="end at the first such finding")
    grace = "how long a command has to end before SIGKILL; 0 for no limit (default: %(default)g)"
    add("--grace", metavar="SECONDS", type=_flags.amount, default=DEFAULT_GRACE_S, help=grace)
    add("--throws", action="store_true", help="also record C++ exceptions")
    _flags.add_rules(parser)
    add("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="a command to launch")


def run(arguments: argparse.Namespace) -> int:
    fail_on, suppressions = _reporting.rules(arguments)
    stop_on = _reporting.parse_selection(arguments.stop_on, "--stop-on")
    path = Path(arguments.output or _free_name())
    options = Options(
        **_flags.probing_options(arguments),
        command=arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command,
        keep_last=arguments.keep_last,
        throws=arguments.throws,
        grace=arguments.grace,
        ignored_signals=signals.ignored(),
        environment=procfs.own_first_environment(),  # in the C locale, Python adds LC_CTYPE to its own
    )
    messages = _Messages(options, path, stop_on)
    with signals.catching(signals.PASSED_ON) as received:
        session = Session(
            options,
            path,
            overwrite=arguments.force,
            observer=messages,
            stop_on=stop_on,
            suppressions=suppressions,
            received=received,
        )
        try:
            outcome = session.run()
        except Exception:
            messages.close()
            _say_what_is_left(session.recorder, path)
            raise
        messages.close()

    failed = False
    if path.is_file():
        report = _reporting.load([path], suppressions)
        print(file=sys.stderr)
        failed = _reporting.show(report, fail_on, sys.stderr)
        print(f"\nThe trace is in {path}. Try: gilscope plot {path} -o timeline.png", file=sys.stderr)
    elif fail_on:
        print(f"gilscope: --fail-on can't read the trace back from {path}", file=sys.stderr)
        failed = True
    if outcome.shortfall:
        raise outcome.shortfall
    if failed:
        return 1
    return _ENDED_BY_US if outcome.ended_command else _shell_status(outcome.exit_code or 0)


def _say_what_is_left(recorder: Recorder, path: Path) -> None:
    """After a failure our own status is 2, so the command's has to be told."""
    if recorder.exit_code is not None and (recorder.ready or recorder.shortfall):
        kept = f" What was recorded is in {path}." * path.is_file()
        status = _shell_status(recorder.exit_code)
        print(f"gilscope: the command ended with status {status}.{kept}", file=sys.stderr)


def _shell_status(exit_code: int) -> int:
    return exit_code if exit_code >= 0 else 128 - exit_code


def _free_name() -> str:
    names = (f"run{f'-{n}' if n > 1 else ''}.gilscope" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
