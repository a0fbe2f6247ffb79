"""critical-section-suspended: free-threaded CPython lets go of a thread's sections whenever it blocks."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from ....tracefile.events import Type
from ....tracefile.records import Frame, Header, Owner
from ... import stacks
from ...model import Run
from ..describe import evidence
from ..detector import Context, Detector
from ..finding import Finding, make_id

KIND = "critical-section-suspended"


def find(run: Run, context: Context) -> Iterator[Finding]:
    entered = {
        (event.thread, event.lock) for event in run.rare_events if event.type == Type.RESUME and event.arg
    }
    for event in run.rare_events:
        if event.type != Type.SUSPEND:
            continue
        site, thread = run.sites[event.site], run.threads[event.thread]
        header = run.headers[run.process_of(event.thread).trace]
        openers = [index for index in site.sections if 0 <= index < len(site.frames)]
        # The interpreter's own sections are written to be suspended. An extension's often aren't.
        foreign = [index for index in openers if _is_extension(site.frames[index], header)]
        index = next(iter(foreign + openers), None)
        opener = None if index is None else site.frames[index]
        name = stacks.function(opener) if opener else "an unknown function"
        inside = site.frames[:index]
        called = stacks.callee(inside) if all(map(stacks.is_plumbing, inside)) else None
        cause = stacks.function(called) if called else stacks.place(inside or site.frames)
        intruded = (event.thread, event.lock) in entered
        locks = [] if event.lock is None else [run.locks[event.lock]]
        outermost = next((frame for frame in reversed(inside) if frame.python), None)
        yield Finding(
            id=make_id(KIND, stacks.signature([opener] if opener else site.frames)),
            kind=KIND,
            severity="warning" if foreign else "info",
            summary=f"{thread.name} let go of the critical section in {name} when it blocked in {cause}, "
            + ("and another thread came in." if intruded else "so another thread could come in."),
            advice=f"Leave the object consistent before {name} calls anything that can block or run "
            "Python code, as Py_DECREF can. Move what is to be freed into a local, end the section, and "
            "free it then.",
            locks=tuple(lock.name for lock in locks),
            evidence=(
                evidence(
                    run, thread.id, "suspended the section", event.site, event.time, also=[opener, outermost]
                ),
            ),
            time=event.time,
            processes=(thread.process,),
            notes=() if intruded else ("A thread that came in and left again meanwhile can't be seen.",),
            count=event.count,
            lock_ids=tuple(lock.id for lock in locks),
        )


def _is_extension(frame: Frame, header: Header) -> bool:
    """Returns whether the frame is in an extension module that is not part of the standard library."""
    module = (frame.library or "").partition(".")[0]
    # A trace of format 1 doesn't say, so there the names that this Python knows have to do.
    is_standard = frame.standard if header.tells_purposes else module in sys.stdlib_module_names
    return not frame.python and frame.owner == Owner.PROGRAM and not is_standard


DETECTOR = Detector(kind=KIND, find=find)
