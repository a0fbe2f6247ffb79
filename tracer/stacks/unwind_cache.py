"""Unwinds the stacks of many threads, and those that are alike only once.

Two stacks are alike if every value that the first one's unwinding used is the same in the second: each
return address, and each frame pointer as a distance from the stack pointer.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from ..binary.cpu import CPU
from ..process.space import AddressSpace
from .unwind import NativeFrame, UnwindInput, unwind, unwind_inputs, without_wrappers

_MAX_PATTERNS = 4  # of stacks with one pc and one size; comparing with more would cost what it saves


class Unwound(NamedTuple):
    """A stack's frames. The list is shared with the stacks that are alike, and has the first one's sp."""

    frames: list[NativeFrame]
    cut: bool
    sp: int = 0

    def placed_at(self, sp: int) -> list[NativeFrame]:
        """Returns the frames as they lie in the stack that has this stack pointer."""
        shift = sp - self.sp
        if not shift:
            return self.frames
        return [replace(frame, sp=frame.sp + shift, cfa=frame.cfa + shift) for frame in self.frames]


class _Pattern:
    """One unwound stack, with the values that another must share to have the same frames."""

    def __init__(
        self, unwound: Unwound, used: list[UnwindInput], registers: dict[int, int], stack: bytes
    ) -> None:
        self.unwound = unwound
        self._slices: list[slice] = []  # of the return addresses in the stack, which are nearly all
        self._others: list[UnwindInput] = []
        for each in used:
            if each.slot is None or each.slot < 0 or each.on_stack:
                self._others.append(each)
            else:
                self._slices.append(slice(each.slot, each.slot + 8))
        self._values = self._read(registers, stack)

    def _read(self, registers: dict[int, int], stack: bytes) -> tuple[list[bytes], list[int | None]]:
        return [stack[at] for at in self._slices], [_value(each, registers, stack) for each in self._others]

    def fits(self, registers: dict[int, int], stack: bytes) -> bool:
        return self._read(registers, stack) == self._values


class UnwindCache:
    """Unwinds the stacks of one snapshot. It assumes that the same code stays at the same addresses."""

    def __init__(self, space: AddressSpace) -> None:
        self._space = space
        self._patterns: dict[tuple[int, int, int], list[_Pattern]] = defaultdict(list)

    def unwind(self, registers: dict[int, int], stack: bytes) -> Unwound:
        """Unwinds a copy of a stack that starts at the stack pointer."""
        patterns = self._patterns[registers[CPU.pc], len(stack), len(registers)]
        for pattern in patterns:
            if pattern.fits(registers, stack):
                return pattern.unwound
        frames, cut = unwind(self._space, registers, registers[CPU.sp], stack)
        unwound = Unwound(without_wrappers(frames), cut, registers[CPU.sp])
        if len(patterns) < _MAX_PATTERNS and (used := unwind_inputs(frames, len(stack))) is not None:
            patterns.append(_Pattern(unwound, used, registers, stack))
        return unwound


def _value(each: UnwindInput, registers: dict[int, int], stack: bytes) -> int | None:
    register, slot, on_stack = each
    if slot is None:
        value = registers.get(register)
    else:
        value = int.from_bytes(stack[slot : slot + 8], "little") if 0 <= slot <= len(stack) - 8 else None
    return value - registers[CPU.sp] if on_stack and value is not None else value
