"""The rule for what a wait is for, and whether it is idle. The tracer and the analysis both ask here.

A wait is *idle* if it is for a condition, event, queue or join, so that no holder keeps the thread waiting.
Two things tell: the kind that the probes reported, and the kind that the waiter's stack shows, which
tracer/stacks/primitives.py puts in `Site.primitive`.

One thing more shows only in a whole trace. A RELEASE with `Flag.SIGNAL` makes every wait for its lock idle.
"""

from __future__ import annotations

from .kinds import Kind


def kind_of_wait(reported: Kind, in_stack: Kind) -> Kind:
    """Returns the kind of lock that a wait is for. The stack decides where the probes saw only a futex."""
    # The probes know every GIL by its address, so a futex is none, whatever its stack looks like.
    return in_stack if reported == Kind.FUTEX and in_stack not in (Kind.NONE, Kind.GIL) else reported


def is_idle(reported: Kind, in_stack: Kind) -> bool:
    """Returns whether a wait is idle. It may be so on a real lock: threading builds its joins on those."""
    kind = kind_of_wait(reported, in_stack)
    return kind == Kind.IDLE or (in_stack == Kind.IDLE and kind.traits.anyone_may_release)
