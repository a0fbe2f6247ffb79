"""`gilscope record`: traces processes or a command into a file, and then prints the report."""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from pathlib import Path

from .. import signals
from ..base.errors import TraceFileError
from ..session import Session
from ..tracer.options import DEFAULT_GRACE_S, Options
from ..tracer.process import procfs
from ..tracer.recording.recorder import Recorder
from ..ui import flags, reporting
from ..ui.record_messages import RecordMessages

_STATUS_IF_ENDED_BY_US = 124  # as `timeout` exits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_pids(parser, required=False)
    flags.add_trace_output(parser, "the trace (default: run.gilscope, or the next free run-N.gilscope)")
    flags.add_probing(parser)
    add("--keep-last", metavar="SECONDS", type=flags.seconds, help="keep only the latest events")
    add("--stop-on", metavar="KIND", help="end at the first such finding")
    grace = "how long a command has to end before SIGKILL; 0 for no limit (default: %(default)g)"
    add("--grace", metavar="SECONDS", type=flags.amount, default=DEFAULT_GRACE_S, help=grace)
    add("--throws", action="store_true", help="also record C++ exceptions")
    flags.add_stall(parser)
    flags.add_rules(parser)
    add("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="a command to launch")


def run(arguments: argparse.Namespace) -> int:
    fail_on, suppressions = reporting.rules(arguments)
    stop_on = reporting.parse_selection(arguments.stop_on, "--stop-on")
    path = Path(arguments.output or _free_name())
    options = Options(
        **flags.probing_options(arguments),
        command=arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command,
        keep_last=arguments.keep_last,
        throws=arguments.throws,
        grace=arguments.grace,
        stall=arguments.stall,
        ignored_signals=signals.ignored(),
        environment=procfs.own_first_environment(),  # in the C locale, Python adds LC_CTYPE to its own
    )
    messages = RecordMessages(options, path, stop_on)
    with signals.catching(signals.PASSED_ON) as received:
        session = Session(
            options,
            path,
            overwrite=arguments.force,
            listener=messages,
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
        report = reporting.load([path], suppressions, arguments.stall)
        print(file=sys.stderr)
        try:
            is_free = not options.command and not _is_standard_output(path)
            failed = reporting.show(report, fail_on, sys.stdout if is_free else sys.stderr)
        finally:
            print(f"\nThe trace is in {path}. Try: gilscope plot {path} -o timeline.png", file=sys.stderr)
    elif not path.exists():
        _say_what_is_left(session.recorder, path)
        raise TraceFileError(
            f"{path} was moved or removed during the recording, so there is no report.",
            "If it was moved, read it with `gilscope report`.",
        )
    elif fail_on:
        print(f"gilscope: --fail-on can't read the trace back from {path}", file=sys.stderr)
        failed = True
    if outcome.shortfall:
        raise outcome.shortfall
    if failed:
        return 1
    return _STATUS_IF_ENDED_BY_US if outcome.ended_command else _shell_status(outcome.exit_code or 0)


def _is_standard_output(path: Path) -> bool:
    return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))


def _say_what_is_left(recorder: Recorder, path: Path) -> None:
    """Prints the command's exit status after a failure, since gilscope's own status is then 2."""
    if recorder.exit_code is not None and (recorder.ready or recorder.shortfall):
        kept = f" What was recorded is in {path}." * path.is_file()
        status = _shell_status(recorder.exit_code)
        print(f"gilscope: the command ended with status {status}.{kept}", file=sys.stderr)


def _shell_status(exit_code: int) -> int:
    """Returns the status that a shell would give for an exit code, or for minus a signal."""
    return exit_code if exit_code >= 0 else 128 - exit_code


def _free_name() -> str:
    names = (f"run{f'-{n}' if n > 1 else ''}.gilscope" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
