"""Finds the probes for the inlined copies of a function.

The function around a copy is treated as the probed one. It is a small one that calls methods, and returns
their result. A copy that doesn't fit this gets no probe, and bpf/balance.h notices the missed holds.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ....binary.cfi import row_at
from ....binary.cpu import X86_64
from ....binary.disassembly import Disassembly
from ....binary.inlined_copies import InlinedCopy, inlined_copies, reached_from
from ....binary.instruction import Flow, Instruction, Trap
from ...ops import Hint, Op, Probe
from .choice import ProbedFunction, probe_at

_PT_REGS = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10"),
    *("r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi"),
)
_DWARF_RBP = 6
_MAX_PUSHED_BYTES = 255 * 8  # what a cookie can say


def probe_copies(code: Disassembly, functions: Collection[ProbedFunction]) -> Iterator[Probe]:
    """Yields the probes for each copy of these functions, except for one that calls any of them."""
    by_entry = {function.entry: function for function in functions}
    for copy in inlined_copies(code, by_entry):
        function = by_entry[copy.function]
        reached, is_whole = reached_from(code, copy.first.address)
        peers = {each.entry for each in functions if each.op is function.op}
        if any(each.target in peers for each in reached) or (function.result and not is_whole):
            continue
        if probe := _entry_probe(code, copy, function):
            returns = (each for each in reached if each.flow is Flow.RETURN and function.result)
            yield from (probe_at(code, each, Op.RESULT) for each in returns)
            yield probe


def _entry_probe(code: Disassembly, copy: InlinedCopy, function: ProbedFunction) -> Probe | None:
    count = 1
    if function.op in (Op.LOCK_ACQUIRE, Op.RLOCK_ACQUIRE) and Hint.NO_ARGUMENTS not in function.hint:
        count = 4 if Hint.FASTCALL in function.hint else 3
    return probe_inside(code, copy.first, function.op, function.hint, copy.arguments[:count])


def probe_inside(
    code: Disassembly, at: Instruction, op: Op, hint: Hint, arguments: Sequence[str | None]
) -> Probe | None:
    """Returns a probe in the middle of an x86-64 function, whose arguments are in these registers."""
    registers = tuple(_PT_REGS.index(name) for name in arguments if name in _PT_REGS)
    fde = code.binary.frames.find(at.address)
    if len(registers) < len(arguments) or fde is None or code.trap(at) is Trap.REFUSED:
        return None
    cfa, _ = row_at(fde, at.address, X86_64)
    if cfa.expression or cfa.register not in (X86_64.sp, _DWARF_RBP) or cfa.offset > _MAX_PUSHED_BYTES:
        return None
    hint |= Hint.FROM_FRAME_POINTER if cfa.register == _DWARF_RBP else Hint.NONE
    return replace(probe_at(code, at, op, hint, pushed=cfa.offset - 8), arguments=registers)
