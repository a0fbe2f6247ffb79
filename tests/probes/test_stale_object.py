"""An object that was compiled from other C than today's is refused with a remedy. No privilege is needed."""

import pytest
from gilscope.tracer.sources.ebpf.engines import builtin
from gilscope.tracer.sources.ebpf.engines.base import OBJECT, PROGRAMS
from gilscope.tracer.sources.sizes import SIZES

from gilscope.base.errors import HostError


@pytest.mark.parametrize("missing", ["targets", "losses", "on_timer", "locate_recorder"])
def test_an_object_without_a_map_or_a_program_is_refused(tmp_path, monkeypatch, missing):
    compiled = OBJECT.read_bytes()
    (tmp_path / OBJECT.name).write_bytes(
        compiled.replace(f"{missing}\0".encode(), f"{missing.upper()}\0".encode())
    )
    monkeypatch.setattr(builtin, "OBJECT", tmp_path / OBJECT.name)
    with pytest.raises(HostError, match=f"out of date: they lack {missing}\\.") as refusal:
        builtin.load(SIZES, PROGRAMS, uprobe_multi=False)
    assert "bpf/build.py" in refusal.value.remedy


def test_a_missing_object_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(builtin, "OBJECT", tmp_path / OBJECT.name)
    with pytest.raises(HostError, match="can't be opened") as refusal:
        builtin.load(SIZES, PROGRAMS, uprobe_multi=False)
    assert "bpf/build.py" in refusal.value.remedy
