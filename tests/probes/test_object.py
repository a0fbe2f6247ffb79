"""The compiled probes suit the oldest supported kernel, Linux 5.15, and our own loader."""

import struct
from pathlib import Path

import pytest
from gilscope.bpf.build import MACHINES
from gilscope.tracer.sources.abi import BPF_FOLDER
from gilscope.tracer.sources.ebpf.engines.base import MAPS
from gilscope.tracer.sources.ebpf.engines.builtin import read_object
from gilscope.tracer.sources.ebpf.kernel import Kernel

LAST_HELPER = 175  # bpf_task_pt_regs
LD, LDX, ST, STX, ALU, JMP, JMP32, ALU64 = range(8)


@pytest.fixture(params=MACHINES)
def programs(request):
    return read_object(BPF_FOLDER / f"gilscope-{request.param}.bpf.o")


def is_too_new(opcode, registers, offset, constant):
    kind, mode, source = opcode & 7, opcode & 0xE0, registers >> 4
    if kind == STX and mode == 0xC0:  # arm64's JIT knew only the plain atomic add until 5.18
        return constant != 0
    if kind == LDX:  # loads that extend the sign came with 6.6, like those below
        return mode != 0x60
    if kind in (ALU, ALU64):  # signed division, moves that extend the sign, and swaps of bytes
        return offset != 0 or opcode == 0xD7
    if opcode == 0x85:  # a call of anything but a helper would also need a relocation
        return source != 0 or constant > LAST_HELPER
    return opcode in (0x06, 0xE5)  # the long jump, and may_goto


def test_no_instruction_or_helper_is_newer_than_linux_5_15(programs):
    code = b"".join(program.code for program in programs.values())
    instructions = set(struct.iter_unpack("<BBhi", code))
    assert len(instructions) > 1000
    assert [each for each in instructions if is_too_new(*each)] == []


@pytest.mark.parametrize(
    "instruction", [(0xDB, 0x21, 0, 1), (0x91, 0x21, 0, 0), (0xBF, 0x21, 8, 0), (0x85, 0, 0, 181)]
)
def test_that_check_knows_newer_ones(instruction):
    """A fetching add, a load and a move that extend the sign, and bpf_loop."""
    assert is_too_new(*instruction)


def test_every_relocation_loads_a_map(programs):
    uses = [
        (program.code[offset], name) for program in programs.values() for offset, name in program.map_uses
    ]
    assert set(uses) == {(0x18, name) for name in MAPS}


@pytest.mark.live
@pytest.mark.full
def test_our_loader_makes_the_same_maps_as_bcc():
    def shapes(engine):
        with Kernel(engine, programs=["locate_recorder"]) as kernel:
            return {name: shape(fd) for name, fd in kernel._loaded.maps.items()}

    def shape(fd):
        wanted = "map_type", "key_size", "value_size", "max_entries", "map_flags"
        lines = Path(f"/proc/self/fdinfo/{fd}").read_text().splitlines()
        return [line for line in lines if line.startswith(wanted)]

    ours = shapes("builtin")
    assert ours == shapes("bcc")
    assert {len(shape) for shape in ours.values()} == {5}
