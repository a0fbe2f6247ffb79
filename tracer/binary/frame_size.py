"""A frame's size, from its function's x86-64 code, for when the frame pointer is not known.

/proc gives only sp and pc. Searching the stack for a return address would find stale ones.
"""

from __future__ import annotations

import re
from functools import lru_cache

from .cpu import X86_64
from .elf import Binary

_MAX_FUNCTION_BYTES = 128 << 10
_BY_CONSTANT = re.compile(r"rsp, (-?(?:0x[0-9a-f]+|\d))")
_FROM_FRAME_POINTER = re.compile(r"rsp, (rbp|\[rbp - \w+\])")


@lru_cache(maxsize=1024)
def frame_depth(binary: Binary, function: range, address: int) -> int | None:
    """Returns how far the CFA is above sp at an instruction, if that is the same on every path to it."""
    if binary.machine != X86_64.machine or len(function) > _MAX_FUNCTION_BYTES:
        return None
    steps = _steps(binary.read(function.start, len(function)), function.start)
    depths: dict[int, int | None] = {}
    pending: list[tuple[int, int | None]] = [(function.start, 8)]
    while pending:
        at, depth = pending.pop()
        if at not in steps or (at in depths and depths[at] in (depth, None)):
            continue
        depths[at] = depth = None if at in depths else depth
        growth, successors = steps[at]
        pending += [(to, None if depth is None or growth is None else depth + growth) for to in successors]
    return depths.get(address)


def _steps(code: bytes, start: int) -> dict[int, tuple[int | None, list[int]]]:
    """Returns what each instruction adds to the frame, and where it leads. Empty if the size can vary."""
    import capstone

    steps = {}
    end = start
    disassembler = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    for at, size, prefixed, operands in disassembler.disasm_lite(code, start):
        name, end = prefixed.split()[-1], at + size
        growth: int | None = 0
        if name in ("push", "pushfq", "pop", "popfq") and operands != "rsp":
            growth = 8 if name.startswith("push") else -8
        elif name in ("add", "sub") and (constant := _BY_CONSTANT.fullmatch(operands)):
            growth = int(constant[1], 0) * (1 if name == "sub" else -1)
        elif name == "leave" or (name in ("mov", "lea") and _FROM_FRAME_POINTER.fullmatch(operands)):
            growth = None  # an epilogue
        elif name == "enter" or operands.startswith("rsp") or (name == "xchg" and "rsp" in operands):
            return {}  # alloca or realignment, perhaps on a path through a jump table that we can't follow
        successors = [] if name in ("ret", "jmp", "ud2", "hlt") else [end]
        if name.startswith(("j", "loop")) and operands.startswith("0x"):
            successors.append(int(operands, 16))
        steps[at] = growth, successors
    return steps if end == start + len(code) else {}
