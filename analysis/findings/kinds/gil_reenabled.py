"""gil-reenabled: free-threaded CPython turns the GIL on for an extension that may need it."""

from __future__ import annotations

from collections.abc import Iterator

from ....tracefile.events import Type
from ...model import Run
from ..describe import evidence
from ..finding import Finding, make_id

KIND = "gil-reenabled"


def find(run: Run) -> Iterator[Finding]:
    for mark in run.rare_events:
        if mark.type == Type.GIL_ENABLED:
            module = run.sites[mark.site].text or "an extension"
            yield Finding(
                make_id(KIND, module),
                KIND,
                "warning",
                f"Importing {module} turned the GIL on for the rest of this free-threaded process.",
                f"Use a release of {module} that supports free threading. If it is yours and thread-safe, "
                "declare Py_MOD_GIL_NOT_USED. PYTHON_GIL=0 keeps the GIL off, at your own risk.",
                ("GIL",),
                (evidence(run, mark.thread, f"imported {module}", mark.site, mark.time),),
                mark.time,
                (run.threads[mark.thread].process,),
            )
