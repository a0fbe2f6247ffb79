"""Adds to a Run what findings are made from: the lock order, rare events, snapshots and stalls."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ....tracefile.events import Type
from ...model import RUN_ORDER, Held, RareEvent, Run, Waiting
from ...timeline.rows import tuples
from .period import Period


def add_details(run: Run, period: Period) -> None:
    ids, rare, stalls = period.ids, period.analysis.rare_events, period.analysis.stalls

    # Only now is it known of every lock whether it is a signal, which has no holder and only idle waits.
    def true_holds(holds: Iterable[Held]) -> tuple[Held, ...]:
        return tuple(held for held in holds if not run.locks[held.lock].signal)

    def true_wait(wait: Waiting) -> Waiting:
        return replace(wait, idle=run.locks[wait.lock].signal)

    for event in _with_throws_joined(run, map(ids.rare_event, rare.events.values())):
        event.held, event.others = true_holds(event.held), true_holds(event.others)
        event.children = [period.process_ids[id] for id in event.children if id in period.process_ids]
        run.rare_events.append(event)
    run.open_holds += true_holds(map(ids.held, rare.open_holds(period.last)))
    run.open_waits += map(true_wait, map(ids.waiting, rare.open_waits(period.last)))
    for snapshot in map(ids.snapshot, rare.snapshots):
        needs = {run.threads[state.thread].tid: state.needs for state in snapshot.threads}
        threads = tuple(
            replace(
                state,
                waits_for=state.waits_for and true_wait(state.waits_for),
                holds=true_holds(state.holds),
                needs=tuple((needs.get(each.same_as) or [each])[0] for each in state.needs),
            )
            for state in snapshot.threads
        )
        run.snapshots.append(replace(snapshot, threads=threads))
    run.long_holds += map(ids.long_hold, stalls.long_holds(period.last, period.merged_sites))
    run.blocked_with_gil += map(ids.blocked_with_gil, stalls.blocked.values())
    run.convoys += map(ids.convoy, stalls.convoys.values())
    _add_orders(run, period)
    _add_unseen_holds(run, period)


def _with_throws_joined(run: Run, events: Iterable[RareEvent]) -> Iterable[RareEvent]:
    """Makes one of the throws whose sites differ only in what no stack shows, such as its depth in bytes."""
    joined: dict[object, RareEvent] = {}
    for number, event in enumerate(events):
        site, locks = run.sites[event.site], tuple(held.lock for held in event.held)
        throw = event.thread, event.flags, locks, site.text, site.frames
        key = throw if event.type == Type.THROW else number
        if (first := joined.setdefault(key, event)) is not event:
            first.count += event.count
            first.time, first.last = min(first.time, event.time), max(first.last, event.last)
    return joined.values()


def _add_orders(run: Run, period: Period) -> None:
    rows, ids = period.timeline.orders, period.ids
    orders = period.timeline.recorded_orders[rows.row].astype(RUN_ORDER)
    orders["thread"] = ids.threads[rows.thread]
    orders["lock"], orders["held"] = ids.locks[rows.lock], ids.locks[rows.held]
    orders["site"], orders["held_site"] = ids.sites[rows.site], ids.sites[rows.held_site]
    orders["time"], orders["held_since"] = rows.time + ids.shift_ns, rows.held_since + ids.shift_ns
    run.orders = np.concatenate((run.orders, orders))


def _add_unseen_holds(run: Run, period: Period) -> None:
    holds, ids = period.analysis.unseen_holds.holds, period.ids
    holds = holds[~period.locks.signal[holds.lock]]
    for thread, start, end in tuples(ids.threads[holds.thread], holds.start, holds.end):
        run.unseen_holds.setdefault(thread, []).append((start + ids.shift_ns, end + ids.shift_ns))
