"""x86-64 instructions, and what arch/x86/kernel/uprobes.c does with each."""

from __future__ import annotations

import re

import capstone
import numpy as np
from numpy.typing import NDArray

from .instruction import Effect, Flow, Instruction, Trap

_DECODER = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)

_ARGUMENT_NAMES = (
    "rdi edi di dil",
    "rsi esi si sil",
    "rdx edx dx dl dh",
    "rcx ecx cx cl ch",
)
_ARGUMENTS = {name: index for index, names in enumerate(_ARGUMENT_NAMES) for name in names.split()}
_WRITES_NOTHING = re.compile(r"cmp|test|bt|nop|endbr64")
# cmpxchg also writes rax, which is no argument.
_WRITES_FIRST_OPERAND = re.compile(
    r"mov(|abs|zx|sx|sxd|d|q|[au]ps|dq[au])|lea|add|sub|and|or|xor|pxor|xorps|not|neg|inc|dec"
    r"|sh[lr]|sar|cmov\w+|set\w+|(lock )?cmpxchg"
)
_STACK = re.compile(r"\w+ ptr \[rsp( [-+] \w+)?\]")
_SLOT = re.compile(r"qword ptr \[rip ([-+]) (\w+)\]")
_TABLE = re.compile(r"qword ptr \[\w+\*8 \+ \w+\]")

_PREFIXES = bytes([0x26, 0x2E, 0x36, 0x3E, 0x64, 0x65, 0x66, 0x67, 0xF0, 0xF2, 0xF3])
_REFUSED_PREFIXES = frozenset([0x26, 0x2E, 0x36, 0x3E, 0xF0])  # is_prefix_bad(): es, cs, ss, ds, lock
# Kernels have taken VEX and EVEX instructions for others. A call, emulated or stepped, leaves a
# shadow stack without its return address.
_UNSAFE_TO_PROBE = re.compile(r"endbr64|v\w+|\w* ?call|syscall|int\w*|ud\d|hlt")


def decode(code: bytes, address: int) -> list[Instruction]:
    decoded: list[Instruction] = []
    for at, size, mnemonic, operands in _DECODER.disasm_lite(code, address):
        name = mnemonic.rpartition(" ")[2]  # without bnd, notrack or repz
        if name[0] == "j" or name == "call" or name.startswith("loop"):
            decoded.append(_transfer(Instruction(at, size, mnemonic, operands), name, decoded))
        else:
            flow = Flow.RETURN if name == "ret" else Flow.NEXT
            decoded.append(Instruction(at, size, mnemonic, operands, flow))
    return decoded


def _transfer(plain: Instruction, name: str, earlier: list[Instruction]) -> Instruction:
    flow = Flow.CALL if name == "call" else Flow.JUMP if name == "jmp" else Flow.BRANCH
    if plain.operands[0].isdigit():
        return Instruction(*plain[:4], flow, int(plain.operands, 0))
    if slot := _SLOT.fullmatch(plain.operands):
        return plain._replace(flow=flow, slot=plain.end + int(slot[1] + slot[2], 0))
    if flow is Flow.JUMP and _is_switch(plain, earlier):
        flow = Flow.SWITCH
    return plain._replace(flow=flow)


def _is_switch(jump: Instruction, earlier: list[Instruction]) -> bool:
    """Whether an indirect jump goes through a table of addresses, or of distances from that table."""
    if _TABLE.fullmatch(jump.operands):
        return True
    for instruction in reversed(earlier[-8:]):
        if instruction.operands.startswith(f"{jump.operands},"):
            return instruction.mnemonic == "add"
    return False


def effect(instruction: Instruction) -> Effect | None:
    mnemonic = instruction.mnemonic
    if instruction.flow in (Flow.BRANCH, Flow.JUMP, Flow.RETURN):
        return None if mnemonic.startswith("loop") else Effect()
    if _WRITES_NOTHING.fullmatch(mnemonic):
        return Effect()
    if mnemonic == "push":
        return Effect(pushes=8)
    if not _WRITES_FIRST_OPERAND.fullmatch(mnemonic):
        return None
    written, _, source = instruction.operands.partition(", ")
    if written in ("rsp", "esp"):
        return Effect(pushes=int(source, 0)) if mnemonic == "sub" and source[0].isdigit() else None
    if "[" in written:
        return Effect(stores=not _STACK.fullmatch(written))
    return Effect(argument=_ARGUMENTS.get(written))


def trap(instruction: Instruction, code: bytes) -> Trap:
    bare = code.lstrip(_PREFIXES)
    prefixes = code[: len(code) - len(bare)]
    if _REFUSED_PREFIXES.intersection(prefixes) or _UNSAFE_TO_PROBE.fullmatch(instruction.mnemonic):
        return Trap.REFUSED
    if bare[0] in (0xE9, 0xEB) or bare[0] >> 4 == 7 or (bare[0] == 0x0F and bare[1] >> 4 == 8):
        return Trap.REFUSED if 0x66 in prefixes else Trap.EMULATED  # branch_setup_xol_ops()
    register = code.removeprefix(b"\x41")
    if code == b"\x90" or (len(register) == 1 and 0x50 <= register[0] <= 0x57):  # push_setup_xol_ops()
        return Trap.EMULATED
    return Trap.STEPPED


def stub_slot(code: bytes, address: int) -> int | None:
    for instruction in decode(code[:11], address):
        if instruction.mnemonic != "endbr64":
            return instruction.slot if instruction.flow is Flow.JUMP else None
    return None


def scan_calls(code: bytes, address: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    data = np.frombuffer(code, np.uint8)
    before, opcode = data[:-5], data[1:-4]
    through_slot = (before == 0xFF) & ((opcode == 0x15) | (opcode == 0x25))
    at = np.flatnonzero((opcode >> 1 == 0xE8 >> 1) | through_slot).astype(np.int64) + 1
    distances = data[at[:, None] + np.arange(1, 5)].view("<i4")[:, 0]
    return address + at, address + at + 5 + distances
