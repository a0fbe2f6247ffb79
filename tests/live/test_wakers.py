"""Who ended a wait: a thread's own doing names it, and an interrupt that landed on it does not."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from gilscope.tracefile.events import Flag, Type
from gilscope.tracefile.reader import open_trace

from tests.live.harness import PROGRAMS, record
from tests.pythons import python_for


@pytest.mark.core
def test_a_timer_names_nobody_and_a_local_peer_is_named(tmp_path):
    recorded = record(tmp_path, python_for("debian"), PROGRAMS / "wakers.py", flags=("--level", "waits"))
    trace = open_trace(recorded.path)
    events = np.concatenate(list(trace.events()))
    woken = events[(events["type"] == Type.WOKEN) & (events["flags"] & Flag.NO_FUTEX != 0)]
    names = {thread.id: thread.name for thread in trace.threads.values()}
    wakers = defaultdict(Counter)
    for sleeper, waker in woken[["thread", "arg"]].tolist():
        wakers[names[sleeper]][names.get(waker)] += 1
    # A few sleeps of any thread are for the process's memory, which a bystander may well end.
    for sleeper in "precise_timer", "coarse_timer":
        assert wakers[sleeper][None] >= 40, wakers
        assert wakers[sleeper].total() - wakers[sleeper][None] <= 2, wakers
    for sleeper in "pipe", "unix", "tcp", "udp", "close":
        assert wakers[sleeper]["peer"] >= max(5, wakers[sleeper].total() - 2), wakers
