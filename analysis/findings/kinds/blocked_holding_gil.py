"""blocked-holding-gil: a thread slept on a lock without letting go of the GIL, while others waited."""

from __future__ import annotations

from collections.abc import Iterator

from ....tracefile.kinds import Kind
from ... import stacks
from ...model import Run
from ...naming import lock_phrase
from ...words import counted, duration
from ..describe import evidence, place
from ..detector import Context, Detector
from ..finding import Finding, make_id

KIND = "blocked-holding-gil"
MIN_COST_NS = 50_000_000  # for a warning. Time in which the lock's holder had no CPU is not counted.
_TRY_LOCK_ADVICE = " To keep the fast path cheap, try the lock first, and release the GIL only if that fails."


def find(run: Run, context: Context) -> Iterator[Finding]:
    """Yields the costly waits, except those for a lock that a hang is about."""
    explained = {lock for finding in context.explanations for lock in finding.lock_ids}
    stuck = context.explained_threads()
    for block in run.blocked_with_gil:
        lock, thread = run.locks[block.lock], run.threads[block.thread]
        idle = lock.kind == Kind.IDLE  # one such "lock" stands for all of a process's conditions and joins
        if not block.cost_ns or (thread.id in stuck if idle else lock.id in explained):
            continue
        name = "another thread to signal or end" if idle else lock_phrase(lock)
        frames = run.sites[block.site].frames
        shown = [evidence(run, thread.id, f"held the GIL and waited for {name}", block.site, block.time)]
        if block.holder is not None:
            shown.append(evidence(run, block.holder, f"held {name} meanwhile", block.holder_site, side=1))
        # A wait that spans two live readings is rated whole.
        whole = (block.wait_ns + block.earlier_ns) / block.wait_ns
        is_costly = (block.cost_ns - block.starved_ns) * whole >= MIN_COST_NS
        often = f" over {counted(block.count, 'wait')}" if block.count > 1 else ""
        yield Finding(
            id=make_id(KIND, stacks.signature(frames)),
            kind=KIND,
            severity="warning" if is_costly else "info",
            job_state="limited" if is_costly else None,
            summary=f"{thread.name} kept the GIL while it waited {duration(block.wait_ns)}{often} "
            f"for {name}, which cost other threads {duration(block.cost_ns)}.",
            advice=f"Release the GIL around the wait in {place(run, block.site)}."
            + ("" if idle else _TRY_LOCK_ADVICE),
            locks=("GIL",) if idle else ("GIL", lock.name),
            evidence=tuple(shown),
            time=block.time,
            processes=(thread.process,),
            count=block.count,
            cost_ns=block.cost_ns,
            lock_ids=(lock.id,),
        )


DETECTOR = Detector(kind=KIND, find=find, explained_by_hangs=True)
