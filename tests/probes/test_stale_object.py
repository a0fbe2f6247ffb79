"""An object that was compiled from other C than today's is refused with a remedy. No privilege is needed."""

import pytest
from gilscope.tracer.sources.ebpf.engines import builtin, libbpf
from gilscope.tracer.sources.ebpf.engines.base import OBJECT, PROGRAMS
from gilscope.tracer.sources.sizes import SIZES

from gilscope.base.errors import HostError

pytestmark = pytest.mark.parametrize("engine", [builtin, libbpf])


@pytest.mark.parametrize("missing", ["targets", "losses", "on_timer", "locate_recorder"])
def test_an_object_without_a_map_or_a_program_is_refused(tmp_path, monkeypatch, engine, missing):
    compiled = OBJECT.read_bytes()
    (tmp_path / OBJECT.name).write_bytes(
        compiled.replace(f"{missing}\0".encode(), f"{missing.upper()}\0".encode())
    )
    monkeypatch.setattr(engine, "OBJECT", tmp_path / OBJECT.name)
    with pytest.raises(HostError, match=f"out of date: they lack {missing}\\.") as refusal:
        engine.load(SIZES, PROGRAMS, uprobe_multi=False)
    assert "bpf/build.py" in refusal.value.remedy


def test_a_missing_object_is_refused(tmp_path, monkeypatch, engine):
    monkeypatch.setattr(engine, "OBJECT", tmp_path / OBJECT.name)
    with pytest.raises(HostError, match="can't be opened") as refusal:
        engine.load(SIZES, PROGRAMS, uprobe_multi=False)
    assert "bpf/build.py" in refusal.value.remedy
