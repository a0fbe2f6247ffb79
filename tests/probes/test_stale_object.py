"""An object that was compiled from other C than today's is refused with a remedy. No privilege is needed."""

import pytest
from gilscope.tracer.binary.cpu import CPU
from gilscope.tracer.sources.abi import BPF_FOLDER
from gilscope.tracer.sources.ebpf.engines import libbpf
from gilscope.tracer.sources.ebpf.engines.base import PROGRAMS
from gilscope.tracer.sources.ebpf.sizes import SIZES

from gilscope.base.errors import HostError

NAME = f"gilscope-{CPU.name}.bpf.o"


@pytest.mark.parametrize("missing", ["targets", "losses", "on_timer", "locate_recorder"])
def test_an_object_without_a_map_or_a_program_is_refused(tmp_path, monkeypatch, missing):
    compiled = (BPF_FOLDER / NAME).read_bytes()
    (tmp_path / NAME).write_bytes(compiled.replace(f"{missing}\0".encode(), f"{missing.upper()}\0".encode()))
    monkeypatch.setattr(libbpf, "BPF_FOLDER", tmp_path)
    with pytest.raises(HostError, match=f"out of date: they lack {missing}\\.") as refusal:
        libbpf.load(SIZES, PROGRAMS, uprobe_multi=False)
    assert "bpf/build.py" in refusal.value.remedy


def test_a_missing_object_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(libbpf, "BPF_FOLDER", tmp_path)
    with pytest.raises(HostError, match="can't be opened") as refusal:
        libbpf.load(SIZES, PROGRAMS, uprobe_multi=False)
    assert "bpf/build.py" in refusal.value.remedy
