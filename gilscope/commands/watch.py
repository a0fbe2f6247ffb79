"""`gilscope watch`: keeps a flight recording of a service, and saves a copy at each new finding."""

from __future__ import annotations

import argparse
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from .. import signals
from ..analysis.findings import selection
from ..base.errors import GilscopeError
from ..tracer.options import Options
from ..ui import flags, reporting
from ..watching.folder import Folder
from ..watching.session import LastingSession
from ..watching.watcher import Watcher, log

if TYPE_CHECKING:
    from ..watching.metrics import Metrics

_READ_EVERY_S = 2.0
_LOOPBACK = "127.0.0.1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_pids(parser, required=True)
    add("-o", "--output", metavar="DIR", required=True, help="the folder for the traces")
    save_on = "the findings to save a trace for, as --fail-on takes them (default: %(default)s)"
    add("--save-on", metavar="WHAT", default="warning", help=save_on)
    keep_last = "how much of the past a saved trace has, at least (default: %(default)g)"
    add("--keep-last", metavar="SECONDS", type=flags.seconds, default=60.0, help=keep_last)
    max_size = "the folder's limit, past which old traces are removed (default: %(default)g)"
    add("--max-size", metavar="MB", type=flags.amount, default=1000.0, help=max_size)
    add(
        "--metrics",
        metavar="HOST:PORT",
        type=_address,
        help="serve figures to Prometheus; :PORT is on loopback",
    )
    flags.add_stall(parser)
    flags.add_suppress(parser)
    flags.add_probing(parser)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} has no port. Give one as in :9464 or 0.0.0.0:9464")
    return host.strip("[]") or _LOOPBACK, int(port)


def run(arguments: argparse.Namespace) -> int:
    """Runs until a signal that ends programs, --duration, or the end of the processes."""
    save_on, suppressions = selection.parse(arguments.save_on, "--save-on"), reporting.suppressions(arguments)
    options = Options(
        **flags.probing_options(arguments), keep_last=arguments.keep_last, stall=arguments.stall
    )
    with ExitStack() as stack:
        received = stack.enter_context(signals.catching(signals.PASSED_ON))
        metrics = stack.enter_context(closing(_serve(*arguments.metrics))) if arguments.metrics else None
        folder = stack.enter_context(closing(Folder(Path(arguments.output), int(arguments.max_size * 1e6))))
        watcher = Watcher(folder, save_on, received, arguments.keep_last, metrics)
        session = watcher.session = LastingSession(
            options,
            folder.flight,
            listener=watcher,
            suppressions=suppressions,
            received=received,
            read_every_s=min(_READ_EVERY_S, arguments.keep_last / 4),
        )
        outcome = session.run()
    reasons = {"exited": "the processes have ended", "duration": "--duration is over"}
    log(f"stopped watching, since {reasons.get(outcome.reason, f'{outcome.reason} has come')}")
    if outcome.shortfall:
        raise outcome.shortfall
    return 0


def _serve(host: str, port: int) -> Metrics:
    if find_spec("prometheus_client") is None:
        raise GilscopeError(
            "--metrics needs prometheus-client.", "Install it: python -m pip install prometheus-client"
        )
    from ..watching.metrics import Metrics

    metrics = Metrics(host, port)
    log(f"serving metrics at {metrics.url}")
    return metrics
