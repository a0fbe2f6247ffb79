"""Finds the copies of a function that a profile-guided build runs in place of a call through a pointer.

Such a build compares the pointer with the function's address. If they are equal it runs an inlined copy, and
otherwise it makes the call. So the way to that call shows which registers have the copy's arguments.
Only x86-64 code is searched.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from .cpu import X86_64
from .disassembly import JUMPS, Disassembly
from .instruction import Flow, Instruction

ARGUMENT_REGISTERS = "rdi", "rsi", "rdx", "rcx"
_REGISTER = re.compile(r"r([a-d]x|[sd]i|bp|\d+)")
_PART = re.compile(r"e?([a-d])[xlh]|e?([sd]i|bp)l?|(r\d+)[dwb]")
_KEEPS_FLAGS = re.compile(r"mov\w*|lea|nop")
_MAX_REACHED = 2000  # instructions
_MAX_DISTANCE = 8  # instructions from the address to the branch


class InlinedCopy(NamedTuple):
    function: int
    first: Instruction
    arguments: tuple[str | None, ...]  # the register that has each one there, or None if none is known to
    around: int  # where the code goes instead, to call any other function


def inlined_copies(code: Disassembly, functions: Collection[int]) -> Iterator[InlinedCopy]:
    """Yields the copies of the functions at these addresses."""
    if code.binary.headers.cpu is not X86_64:
        return
    for place, function in _mentions(code, functions):
        if (bounds := code.binary.function_at(place)) is None:
            continue
        listing = list(code.piece(bounds.start).values())
        at = next(index for index, each in enumerate(listing) if place < each.end)
        if (branch := _branch_on(listing[at : at + _MAX_DISTANCE], place, function)) and branch.target:
            ways = branch.target, branch.end
            equal, other = ways if branch.mnemonic == "je" else reversed(ways)
            arguments = _arguments_of_call(code, other)
            jumps = (each for each in code.neighbourhood(bounds.start) if each.flow in JUMPS)
            if arguments and not any(jump.target == equal and jump != branch for jump in jumps):
                yield InlinedCopy(function, code.piece(equal)[equal], arguments, other)


def reached_from(code: Disassembly, start: int) -> tuple[list[Instruction], bool]:
    """Returns the instructions that may run from here until the return, and whether those are all."""
    reached: dict[int, Instruction] = {}
    pending, is_whole = [start], True
    while pending and len(reached) < _MAX_REACHED:
        if (address := pending.pop()) in reached:
            continue
        piece = code.piece(address)
        each = reached[address] = piece[address]
        if each.flow in (Flow.NEXT, Flow.CALL, Flow.BRANCH) and each.end in piece:
            pending.append(each.end)
        if each.flow in JUMPS and each.target is not None and not code.imported(each):
            pending.append(each.target)
        elif each.flow in (*JUMPS, Flow.SWITCH):
            is_whole = False
    return list(reached.values()), is_whole and not pending


def own_calls(code: Disassembly, copy: InlinedCopy) -> set[int]:
    """Returns the return addresses of the calls that only the copy makes, and not the way around it."""
    own, shared = (set(reached_from(code, start)[0]) for start in (copy.first.address, copy.around))
    return {each.end for each in own - shared if each.flow is Flow.CALL}


def _mentions(code: Disassembly, functions: Collection[int]) -> Iterator[tuple[int, int]]:
    """Yields each place whose four bytes may be a function's address, or an lea's distance to it."""
    for segment in code.binary.segments:
        if not segment.executable:
            continue
        text = code.binary.read(segment.address, segment.file_size)
        for function in (each for each in functions if each < 1 << 31):
            for match in re.finditer(re.escape(function.to_bytes(4, "little")), text):
                yield segment.address + match.start(), function
        data = np.frombuffer(text, np.uint8)
        at = np.flatnonzero((data[:-5] == 0x8D) & (data[1:-4] & 0xC7 == 0x05)) + 2
        targets = segment.address + at + 4 + data[at[:, None] + np.arange(4)].view("<i4")[:, 0]
        found = np.isin(targets, list(functions))
        yield from zip((segment.address + at[found]).tolist(), targets[found].tolist(), strict=True)


def _branch_on(listing: list[Instruction], place: int, function: int) -> Instruction | None:
    """Returns the branch on whether a pointer is this function, if the first instruction has its address."""
    first = listing[0]
    if first.end != place + 4:
        return None
    operand = first.operands.partition(",")[0] if first.mnemonic == "lea" else hex(function)
    is_compared = False
    for each in listing:
        if each.mnemonic == "cmp":
            is_compared = operand in each.operands.split(", ")
        elif not _KEEPS_FLAGS.fullmatch(each.mnemonic):
            return each if is_compared and each.mnemonic in ("je", "jne") else None
    return None


def _arguments_of_call(code: Disassembly, address: int) -> tuple[str | None, ...]:
    """Returns where the arguments are, if the code here goes straight to a call through a pointer."""
    *steps, last = code.straight_line(address)
    if last.flow not in (Flow.CALL, Flow.JUMP) or last.target is not None or last.slot is not None:
        return ()
    origins: dict[str, str | None] = {}
    for each in steps:
        written, _, source = each.operands.partition(", ")
        if each.mnemonic == "mov" and _REGISTER.fullmatch(written) and _REGISTER.fullmatch(source):
            origins[written] = origins.get(source, source)
        elif each.mnemonic == "pop" or written == "rsp" or code.cpu.effect(each) is not None:
            origins[_whole_register(written)] = None
        else:
            return ()
    return tuple(origins.get(register, register) for register in ARGUMENT_REGISTERS)


def _whole_register(name: str) -> str:
    if not (part := _PART.fullmatch(name)):
        return name
    return f"r{part[1]}x" if part[1] else f"r{part[2]}" if part[2] else part[3]
