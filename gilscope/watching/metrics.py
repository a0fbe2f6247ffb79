"""Serves the figures of `watch` to Prometheus. No label has more than a fixed number of values."""

from __future__ import annotations

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from ..analysis import stacks
from ..analysis.findings import KINDS, SEVERITIES
from ..analysis.findings.finding import JobState
from ..analysis.model import Run
from ..analysis.report import Report
from ..analysis.wait_model import WaitPlace
from ..analysis.words import clip, safe
from ..base.errors import HostError

MAX_PROGRAMS, MAX_FUNCTIONS = 16, 50
_MIN_FUNCTION_NS = 50_000_000  # of waiting in one reading, for a function to take one of those values
_MAX_REMEMBERED = 100_000  # ids of findings
_OTHER = "other"


class _Values:
    """The values of one label. Once there are enough, any further one is "other"."""

    def __init__(self, limit: int) -> None:
        self._limit, self._given = limit, set[str]()

    def get(self, name: str, *, is_worth_one: bool = True) -> str:
        name = clip(safe(name), 120)
        if name and is_worth_one and len(self._given) < self._limit:
            self._given.add(name)
        return name if name in self._given else _OTHER


class Metrics:
    """An HTTP server, in a thread of its own. Close it afterwards."""

    def __init__(self, host: str, port: int) -> None:
        registry = CollectorRegistry()

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            return Gauge(f"gilscope_{name}", about, labels, registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"gilscope_{name}", about, labels, registry=registry)

        busiest = "in the program's busiest process, when last measured."
        self._held = gauge(
            "gil_utilization", f"The share of time that the GIL was held, {busiest}", "program"
        )
        self._wanted = gauge(
            "gil_contention", f"The share of time that it had a waiter, {busiest}", "program"
        )
        self._waits = counter("wait_seconds", "Time waited, by what it was for.", "on", "for_work")
        self._places = counter("function_wait_seconds", "Time waited inside work, by function.", "function")
        self._findings = counter("findings", "Different findings so far.", "kind", "severity")
        self._state = gauge("state", "1 for the verdict's present state.", "state")
        self._processes = gauge("processes", "Python processes that are being watched.")
        self._events = counter("events", "Events recorded.")
        self._lost = counter("lost_events", "Events lost.")
        self._saved = counter("saved_traces", "Traces saved.")
        self._programs, self._functions = _Values(MAX_PROGRAMS), _Values(MAX_FUNCTIONS)
        self._counted: set[tuple[str, str]] = set()
        self._totals = 0, 0
        for kind in KINDS:  # An alert on a rise needs the 0 before it.
            for severity in SEVERITIES:
                self._findings.labels(kind, severity)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise HostError(
                f"Can't serve metrics on {host}:{port}: {error.strerror}.", "Give --metrics another address."
            ) from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.server_port}/metrics"

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def count_saved(self) -> None:
        self._saved.inc()

    def set_totals(self, events: int, lost: int) -> None:
        self._events.inc(events - self._totals[0])
        self._lost.inc(lost - self._totals[1])
        self._totals = events, lost

    def add(self, report: Report) -> None:
        """Takes in one live reading, whose figures are those since the last."""
        run = report.run
        self._set_gil(run)
        for place in run.waits:
            self._waits.labels(_kind_of(run, place), str(place.for_work).lower()).inc(place.total_ns / 1e9)
            if not place.for_work:
                frame = stacks.own_frame(run.sites[place.site].frames)
                name = f"{frame.function} ({(frame.file or '').rpartition('/')[2]})" if frame else ""
                function = self._functions.get(name, is_worth_one=place.total_ns >= _MIN_FUNCTION_NS)
                self._places.labels(function).inc(place.total_ns / 1e9)
        for finding in report.findings:
            if (key := (finding.id, finding.severity)) not in self._counted and len(
                self._counted
            ) < _MAX_REMEMBERED:
                self._counted.add(key)
                self._findings.labels(finding.kind, finding.severity).inc()
        for state in get_args(JobState):
            self._state.labels(state).set(state == report.verdict.state)

    def _set_gil(self, run: Run) -> None:
        living = [process for process in run.processes if process.python and not process.ended]
        self._processes.set(len(living))
        for gauge, figure in (self._held, "gil_utilization"), (self._wanted, "gil_contention"):
            shares: dict[str, float] = {}
            for process in living:
                if (share := getattr(process, figure)) is not None:
                    program = self._programs.get(process.name)
                    shares[program] = max(share, shares.get(program, 0))
            for program, share in shares.items():
                gauge.labels(program).set(share)


def _kind_of(run: Run, place: WaitPlace) -> str:
    if place.lock is not None:
        return run.locks[place.lock].kind.name.lower()
    return _OTHER if place.resource is None else place.resource.name.lower()
