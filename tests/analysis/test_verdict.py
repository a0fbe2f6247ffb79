"""When too little was seen for a verdict."""

import pytest
from gilscope.analysis.report import from_run
from gilscope.tracefile.records import Snapshot

from tests.analysis.history import MS, History, S


@pytest.mark.parametrize(("age", "state"), [(100 * MS, "healthy"), (2 * S, "unknown")])
def test_a_child_without_a_snapshot_may_be_hung_unless_it_is_new(age, state):
    history = History()
    history.add(Snapshot(1, 4 * S, ()))
    history.process(start=5 * S - age, parent=1)
    assert from_run(history.run(end=5 * S)).verdict.state == state
