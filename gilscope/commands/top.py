"""`gilscope top`: shows the last second of a running process, from the same analysis as a report."""

from __future__ import annotations

import argparse
import time
from contextlib import ExitStack

from rich.console import Console
from rich.control import Control

from ..analysis.run import Live
from ..analysis.views.text import print_finding
from ..signals import ENDING, catching
from ..terminal import single_keys, terminal_size
from ..tracefile.records import End, Header
from ..tracer.options import Options
from ..tracer.recording.recorder import Recorder
from ..ui import flags
from ..ui.top_screen import TopScreen

_REFRESH_EVERY_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_pids(parser, required=True)
    flags.add_probing(parser)


def run(arguments: argparse.Namespace) -> int:
    """Runs until `q`, a signal, --duration, or the end of the processes."""
    options = Options(**flags.probing_options(arguments))
    console, view, sinks = Console(), TopScreen(), list[Live]()
    interactive = console.is_terminal and not console.is_dumb_terminal

    def make_sink(header: Header) -> Live:
        sinks.append(Live(header))
        return sinks[0]

    def refresh(lost: int) -> None:
        current = sinks[0].read()
        new = view.update(current, lost)
        if not interactive:
            view.print_plainly(console)
            for finding in new:
                print_finding(current, finding, console)
                console.line()

    with ExitStack() as stack:
        signals = stack.enter_context(catching(ENDING))
        recorder = stack.enter_context(Recorder(options, make_sink))
        typed = stack.enter_context(single_keys()) if interactive else lambda: ""
        screen = stack.enter_context(console.screen()) if interactive else None
        began, size = time.monotonic(), None
        due = began + _REFRESH_EVERY_S
        while not signals and "q" not in (keys := typed()) and recorder.step():
            now = time.monotonic()
            if options.duration is not None and now - began >= options.duration:
                break
            for key in keys:
                view.press(key)
            stale = now >= due
            if stale:
                refresh(recorder.lost)
                due = time.monotonic() + _REFRESH_EVERY_S
            if screen and (stale or keys or size != terminal_size()):
                size = console.size = terminal_size()
                console.control(Control.home())
                screen.update(view.render(console))
        sinks[0].add(End(recorder.finish(), "top ended"))
    refresh(recorder.lost)  # a crash or a teardown bug shows only in the last events
    if interactive:
        for seen_in, finding in view.findings.values():
            print_finding(seen_in, finding, console)
            console.line()
    return 0
