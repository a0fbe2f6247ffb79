"""arm64 instructions, and what arch/arm64/kernel/probes/decode-insn.c does with each."""

from __future__ import annotations

import re

import capstone
import numpy as np
from numpy.typing import NDArray

from .instruction import Effect, Flow, Instruction, Trap

_DECODER = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
_DECODER.skipdata = True  # all instructions are four bytes long, so an unknown one can be passed over

_FLOWS = {
    **dict.fromkeys(("b", "br"), Flow.JUMP),
    **dict.fromkeys(("bl", "blr"), Flow.CALL),
    **dict.fromkeys(("cbz", "cbnz", "tbz", "tbnz"), Flow.BRANCH),
    **dict.fromkeys(("ret", "retaa", "retab"), Flow.RETURN),
}
_ARGUMENTS = {f"{width}{index}": index for width in "wx" for index in range(4)}
_STACK_AND_LINK = frozenset(("sp", "wsp", "x30", "w30", "lr"))
# paciasp only signs the link register, which whoever reads return addresses has to expect anyway.
_HINTS = re.compile(r"nop|bti|paci[ab]sp")
_COMPARISONS = re.compile(r"c?cm[pn]|tst")
_WRITES_FIRST_OPERAND = re.compile(
    r"mov[iknz]?|fmov|mvn|neg|adrp?|(add|sub|and|bic)s?|orr|eor|ls[lr]|asr|[su]bf(x|iz)|[su]xt[bhw]"
    r"|cs(el|et|etm|inc|inv|neg)|mrs"
)
# Exclusive loads are left out: a trap between one and its store makes the store fail for ever.
_MEMORY = re.compile(r"(ld|st)(p|u?r|ar|lr)(s?[bhw])?")
_ADDRESS = re.compile(r"(.+), \[(\w+)(?:, ([^\]]+))?\](!|, .+)?")
_SIMULATED = re.compile(r"b|bl|br|blr|ret|b\.\w+|[ct]bn?z|adrp?")


def decode(code: bytes, address: int) -> list[Instruction]:
    decoded: list[Instruction] = []
    for at, size, mnemonic, operands in _DECODER.disasm_lite(code, address):
        flow = Flow.BRANCH if mnemonic.startswith("b.") else _FLOWS.get(mnemonic, Flow.NEXT)
        target = slot = None
        if mnemonic in ("br", "blr"):
            flow, slot = _through_register(flow, operands, decoded[-16:])
        elif flow not in (Flow.NEXT, Flow.RETURN):
            target = _immediate(operands)
        decoded.append(Instruction(at, size, mnemonic, operands, flow, target, slot))
    return decoded


def _immediate(operands: str) -> int:
    return int(operands.rpartition("#")[2], 0)


def _through_register(flow: Flow, register: str, earlier: list[Instruction]) -> tuple[Flow, int | None]:
    """Returns the flow and the GOT slot of an indirect jump or call, from the code before it.

    A GOT entry is read by adrp and ldr. A jump table's entry is added to a base.
    """
    offset = None
    for instruction in reversed(earlier):
        written, _, source = instruction.operands.partition(", ")
        if written != register or instruction.mnemonic.startswith(("st", "cmp", "cb", "tb")):
            continue
        if instruction.mnemonic == "adrp" and offset is not None:
            return flow, _immediate(source) + offset
        if offset is not None:
            break
        if instruction.mnemonic == "mov":
            register = source
        elif instruction.mnemonic == "ldr" and (load := re.fullmatch(r"\[(\w+)(?:, #(\w+))?\]", source)):
            register, offset = load[1], int(load[2] or "0", 0)
        else:
            return Flow.SWITCH if flow is Flow.JUMP and instruction.mnemonic == "add" else flow, None
    return flow, None


def effect(instruction: Instruction) -> Effect | None:
    mnemonic, operands = instruction.mnemonic, instruction.operands
    if instruction.flow in (Flow.BRANCH, Flow.JUMP, Flow.RETURN):
        return Effect()
    if _HINTS.fullmatch(mnemonic) or _COMPARISONS.fullmatch(mnemonic):
        return Effect()
    if mnemonic == "sub" and re.fullmatch(r"sp, sp, #\w+", operands):
        return Effect(pushes=_immediate(operands))
    if _WRITES_FIRST_OPERAND.fullmatch(mnemonic):
        return _writing(operands.split(", ")[:1])
    if _MEMORY.fullmatch(mnemonic) and (access := _ADDRESS.fullmatch(operands)):
        registers, base, offset, write_back = access.groups()
        if mnemonic.startswith("ld"):
            return None if write_back else _writing(registers.split(", "))
        if not write_back:
            return Effect(stores=base != "sp")
        if base == "sp" and write_back == "!":
            return Effect(pushes=-_immediate(offset))
    return None


def _writing(registers: list[str]) -> Effect | None:
    if _STACK_AND_LINK.intersection(registers):
        return None
    return Effect(argument=min((_ARGUMENTS[r] for r in registers if r in _ARGUMENTS), default=None))


def trap(instruction: Instruction, code: bytes) -> Trap:
    mnemonic = instruction.mnemonic
    if _SIMULATED.fullmatch(mnemonic):
        return Trap.EMULATED
    # Kernels before 5.8 refuse bti and paciasp; none takes retaa.
    if _HINTS.fullmatch(mnemonic) or instruction.flow is not Flow.NEXT:
        return Trap.REFUSED
    known = any(kind.fullmatch(mnemonic) for kind in (_COMPARISONS, _WRITES_FIRST_OPERAND, _MEMORY))
    return Trap.STEPPED if known else Trap.REFUSED


def stub_slot(code: bytes, address: int) -> int | None:
    stub = [each for each in decode(code, address) if each.mnemonic not in ("bti", "autia1716")][:4]
    return stub[3].slot if [each.mnemonic for each in stub] == ["adrp", "ldr", "add", "br"] else None


def scan_calls(code: bytes, address: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    words = np.frombuffer(code, "<i4", len(code) // 4)
    index = np.flatnonzero(words & 0x7C000000 == 0x14000000).astype(np.int64)  # b and bl
    at = address + 4 * index
    return at, at + (words[index] << 6 >> 4)
