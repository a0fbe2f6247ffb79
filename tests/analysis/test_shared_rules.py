"""The rules in tracefile/ that the tracer and the analysis share."""

import numpy as np
import pytest
from gilscope.tracefile.events import EVENT, Flag, Type
from gilscope.tracefile.holds import open_takes, pair_holds
from gilscope.tracefile.idle import is_idle, kind_of_wait
from gilscope.tracefile.kinds import Kind
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.analysis.history import History


@pytest.mark.parametrize(
    ("reported", "in_stack", "kind", "idle"),
    [
        (Kind.IDLE, Kind.NONE, Kind.IDLE, True),
        (Kind.FUTEX, Kind.IDLE, Kind.IDLE, True),
        (Kind.FUTEX, Kind.MUTEX, Kind.MUTEX, False),
        (Kind.FUTEX, Kind.GIL, Kind.FUTEX, False),
        (Kind.PY_LOCK, Kind.IDLE, Kind.PY_LOCK, True),
        (Kind.MUTEX, Kind.IDLE, Kind.MUTEX, False),
    ],
)
def test_what_a_wait_is_for_and_whether_it_is_idle(reported, in_stack, kind, idle):
    assert (kind_of_wait(reported, in_stack), is_idle(reported, in_stack)) == (kind, idle)
    h = History()
    h.wait(h.thread("a"), h.lock(kind=reported), 0, 10, h.site("sleep", primitive=in_stack))
    run = h.run()
    assert (run.locks[0].kind, run.threads[0].idle_ns) == (kind, 10 * idle)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.booleans()), min_size=1))
def test_the_shortcut_to_open_holds_agrees_with_pairing_them_all(steps):
    events = np.zeros(len(steps), EVENT)
    events["thread"], events["lock"], takes = zip(*steps, strict=True)
    events["type"] = np.where(takes, Type.ACQUIRE, Type.RELEASE)
    events["flags"] = Flag.SHARED  # so that no thread's take ends another's hold
    order = np.lexsort((events["thread"], events["lock"]))
    runs = pair_holds(*(events[name][order] for name in ("type", "lock", "thread")))
    found, _ = open_takes(*(events[name] for name in ("type", "thread", "lock", "flags")), np.zeros_like)
    assert sorted(found) == sorted(order[runs.last[~runs.released]])
