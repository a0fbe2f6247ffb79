"""A misspelt column, or one that a table doesn't have, must fail the type check."""

import re
from pathlib import Path

import pytest
from gilscope.analysis import timeline

RIGHT = """
holds.start = holds[holds.end > 0].end
tuples(holds.lock, Spans.of(holds).end, Spans.joined(spans, holds).start)
Tally(LockSums).add(LockSums(lock=holds.lock, value=holds.end))
"""
WRONG = """
holds.strat
holds.strat = holds.end
holds[holds.end > 0].strat
Spans.of(holds).thread
Holds.of(spans)
holds + spans
Spans(lock=holds.lock, strat=holds.start, end=holds.end)
Tally(LockSums).add(LockSums(lock=holds.lock, vaule=holds.end))
Tally(LockSums).rows().thread
"""
HEAD = """
from gilscope.analysis.timeline.rows import LockSums, Tally, tuples
from gilscope.analysis.timeline.tables import Holds, Spans
holds, spans = Holds.empty(), Spans.empty()
"""


def test_mypy_rejects_each_wrong_column_and_no_right_one(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    # mypy doesn't follow setuptools' package_dir, so it gets a tree of links laid out as installed.
    root = Path(timeline.__file__).parents[2]
    (tmp_path / "gilscope").mkdir()
    (tmp_path / "gilscope/__init__.py").touch()
    for name in "analysis", "tracefile":
        (tmp_path / "gilscope" / name).symlink_to(root / name)
    (tmp_path / "use.py").write_text(source := HEAD + RIGHT + WRONG)
    monkeypatch.chdir(tmp_path)
    output = api.run(["--follow-imports=silent", "use.py"])[0]
    rejected = {source.splitlines()[int(line) - 1] for line in re.findall(r"use.py:(\d+): error", output)}
    assert rejected == set(WRONG.strip().splitlines())
