"""event-loop-blocked: one callback or task step kept an event loop from running for 100 ms or more."""

from __future__ import annotations

from collections.abc import Iterator

from ....tracefile.resources import Resource
from ... import stacks
from ...model import Run
from ...naming import thread_phrase
from ...wait_model import LoopBlocks
from ...words import counted, duration, percent
from ..describe import evidence, python_identity
from ..detector import Context, Detector
from ..finding import Finding, make_id

KIND = "event-loop-blocked"
_MOSTLY = 0.9


def find(run: Run, context: Context) -> Iterator[Finding]:
    """Yields the blocks of the loops that are not in a hang."""
    stuck = context.explained_threads()
    return (_finding(run, blocks) for blocks in run.loop_blocks if blocks.thread not in stuck)


def _finding(run: Run, blocks: LoopBlocks) -> Finding:
    site, thread = run.sites[blocks.site], run.threads[blocks.thread]
    asleep = blocks.asleep_ns / blocks.total_ns
    sleeps = site.need is not None and site.need.resource is Resource.TIME
    waited = "slept" if sleeps else f"waited for {site.need.name}" if site.need else "waited"
    if asleep >= _MOSTLY or asleep <= 1 - _MOSTLY:
        how = waited if asleep >= _MOSTLY else "computed"
    else:
        how = f"{waited} for {percent(asleep)} of that time, and computed for the rest"
    length = duration(blocks.longest_ns)
    often = f"up to {length}, {counted(blocks.count, 'time')}," if blocks.count > 1 else length
    frame = stacks.callback_frame(site.frames)
    code = stacks.label(frame) if frame else "a callback"
    if asleep < 0.5:
        advice = (
            f"Move the work of {code} to a process pool (loop.run_in_executor), or await between its parts."
        )
    else:
        instead = "asyncio.sleep" if sleeps else "an asynchronous version of that call"
        advice = f"Don't block in {code}. Await {instead}, or run it in a thread (asyncio.to_thread)."
    notes = ["Time spent computing is estimated from samples."] * (asleep < _MOSTLY)
    if is_cell := stacks.is_cell(site.frames):
        notes.append("It looks like a notebook's cell, which always blocks the loop that runs it.")
    return Finding(
        id=make_id(KIND, python_identity([frame] if frame else site.frames)),
        kind=KIND,
        severity="info" if is_cell else "warning",
        job_state=None if is_cell else "limited",
        limited_by="its event loop",
        summary=f"The event loop of {thread_phrase(run, thread)} was blocked for {often}"
        f" in {code}, which {how}.",
        advice=advice,
        evidence=(evidence(run, thread.id, "kept the loop from running", blocks.site, blocks.time),),
        notes=tuple(notes),
        time=blocks.time,
        processes=(thread.process,),
        count=blocks.count,
        cost_ns=blocks.total_ns,
    )


DETECTOR = Detector(kind=KIND, find=find, explained_by_hangs=True)
