"""The `gilscope` program: picks the command, and is the one place where errors are printed."""

from __future__ import annotations

import argparse
import gc
import signal
import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any

from . import stdio
from .base.errors import GilscopeError
from .base.imports import import_numpy
from .commands import COMMANDS

# So many new objects come between two collections. The records of a trace are many, and form no cycles.
_GC_THRESHOLD = 20_000


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("gilscope", version("gilscope"))
        parser.exit()


def build_parser(loaded: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """Returns a parser that lists every command, and knows the flags of those in `loaded`."""
    parser = argparse.ArgumentParser(
        prog="gilscope",
        description="Finds out why a Python process hangs, crawls, or crashes at exit.",
        epilog="Stuck now? sudo gilscope dump -p PID.  Slow? sudo gilscope record -p PID --duration 10.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, about in COMMANDS.items():
        command = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        if name in loaded:
            import_numpy()
            module = import_module(f".commands.{name}", __package__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def program() -> int:
    """Runs main() as a whole process, which is about to exit when this returns."""
    gc.set_threshold(_GC_THRESHOLD)
    status = main()
    gc.freeze()  # Otherwise the exit searches all that is left for garbage, for up to half a second.
    return status


def main(argv: Sequence[str] | None = None) -> int:
    with stdio.guarded() as messages:
        status = _run(sys.argv[1:] if argv is None else argv)
        messages.flush()
        return 2 if messages.failed else status


def _run(argv: Sequence[str]) -> int:
    try:
        try:
            named = [word for word in argv if word in COMMANDS][:1]
            arguments = build_parser(named).parse_args(argv)
            return int(arguments.run(arguments))
        finally:
            sys.stdout.flush()
    except GilscopeError as error:
        if isinstance(error, stdio.OutputError) and error.reader_left:  # as in `gilscope report | head`
            return 128 + signal.SIGPIPE
        from .analysis.words import safe

        print("gilscope:", "\n".join(map(safe, str(error).split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except MemoryError:
        print("gilscope: out of memory.\nGive it more, or record less with --duration.", file=sys.stderr)
        return 2
    except Exception:  # Python would exit with 1, which means a finding
        import traceback

        traceback.print_exc()
        print("gilscope: this is a bug in gilscope. Please report it, with the lines above.", file=sys.stderr)
        return 2
