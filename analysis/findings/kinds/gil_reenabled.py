"""gil-reenabled: free-threaded CPython turns the GIL on for an extension that may need it."""

from __future__ import annotations

from collections.abc import Iterator

from ....tracefile.events import Type
from ...model import Run
from ..describe import evidence
from ..detector import Context, Detector
from ..finding import Finding, make_id

KIND = "gil-reenabled"


def find(run: Run, context: Context) -> Iterator[Finding]:
    for event in run.rare_events:
        if event.type == Type.GIL_ENABLED:
            module = run.sites[event.site].text or "an extension"
            yield Finding(
                id=make_id(KIND, module),
                kind=KIND,
                severity="warning",
                summary=f"Importing {module} turned the GIL on for the rest of this free-threaded process.",
                advice=f"Use a release of {module} that supports free threading. If it is yours and "
                "thread-safe, declare Py_MOD_GIL_NOT_USED. PYTHON_GIL=0 keeps the GIL off, "
                "at your own risk.",
                locks=("GIL",),
                evidence=(evidence(run, event.thread, f"imported {module}", event.site, event.time),),
                time=event.time,
                processes=(run.threads[event.thread].process,),
            )


DETECTOR = Detector(kind=KIND, find=find)
