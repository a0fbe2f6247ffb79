"""gil-convoy: a thread gives up the GIL for a short call, and waits a switch interval to get it back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...model import Convoy, Run
from ...words import duration
from ..describe import evidence, python_identity
from ..detector import Context, Detector
from ..finding import Finding, make_id

KIND = "gil-convoy"
MIN_WAITS = 20
MIN_SHARE = 0.1  # of the time from the first such wait to the last


def find(run: Run, context: Context) -> Iterator[Finding]:
    by_waiter: dict[tuple[int, int], list[Convoy]] = defaultdict(list)
    for convoy in run.convoys:
        by_waiter[convoy.lock, convoy.waiter].append(convoy)
    # The blame has the greatest row first, and of equal keys the last is stored.
    blamed = (
        {(b.lock, b.waiter, b.holder): b.site for b in reversed(run.blame) if b.site} if by_waiter else {}
    )
    for (lock, waiter), convoys in by_waiter.items():
        count, cost = sum(c.count for c in convoys), sum(c.wait_ns for c in convoys)
        start = min(convoy.time for convoy in convoys)
        if count < MIN_WAITS or cost < MIN_SHARE * (max(convoy.last for convoy in convoys) - start):
            continue
        worst = max(convoys, key=lambda convoy: convoy.wait_ns)
        shown = [evidence(run, waiter, "waited to get the GIL back", worst.site, worst.time)]
        rival = "another thread"
        if worst.holder is not None:
            rival = run.threads[worst.holder].name
            site = blamed.get((lock, waiter, worst.holder), 0)
            shown.append(evidence(run, worst.holder, "ran meanwhile", site, side=1))
        process = run.process_of(waiter)
        yield Finding(
            id=make_id(KIND, python_identity(run.sites[worst.site].frames)),
            kind=KIND,
            severity="warning",
            job_state="limited",
            summary=f"{run.threads[waiter].name} waited {duration(cost / count)} on average to get the "
            f"GIL back from {rival} after a short blocking call, {count:,} times and "
            f"{duration(cost)} in all.",
            advice=f"Move the work of {rival} to another process, or make fewer and larger blocking "
            f"calls. Each one costs a switch interval, now {duration(process.switch_interval)}, so a lower "
            "sys.setswitchinterval() also helps, at some cost in throughput.",
            locks=(run.locks[lock].name,),
            evidence=tuple(shown),
            time=start,
            processes=(process.id,),
            count=count,
            cost_ns=cost,
            lock_ids=(lock,),
        )


DETECTOR = Detector(kind=KIND, find=find)
