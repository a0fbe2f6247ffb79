"""Unwinds the stacks of many threads, and those that are alike only once.

Two stacks are alike if every value that steered the first one's unwinding is the same in the second: each
return address, and each frame pointer as a distance from the stack pointer.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from .cpu import CPU
from .space import AddressSpace
from .unwind import NativeFrame, Source, sources, unwind

_MAX_PATTERNS = 4  # of stacks with one pc and one size; comparing with more would cost what it saves


class _Pattern(NamedTuple):
    values: list[tuple[Source, int | None]]
    frames: list[NativeFrame]
    cut: bool


class Unwinder:
    """For one snapshot only: it assumes that the same code stays at the same addresses."""

    def __init__(self, space: AddressSpace) -> None:
        self._space = space
        self._patterns: dict[tuple[int, int, int], list[_Pattern]] = defaultdict(list)

    def unwind(self, registers: dict[int, int], stack: bytes) -> tuple[list[NativeFrame], bool]:
        """Returns what `unwind` does, for a copy of the stack that starts at the stack pointer."""
        start = registers[CPU.sp]
        patterns = self._patterns[registers[CPU.pc], len(stack), len(registers)]
        for values, frames, cut in patterns:
            if all(_value(source, registers, stack) == value for source, value in values):
                shift = start - frames[0].sp
                return [
                    NativeFrame(f.pc, f.sp + shift, f.cfa + shift, f.module, f.function, f.cleanup, f.address)
                    for f in frames
                ], cut
        frames, cut = unwind(self._space, registers, start, stack)
        if len(patterns) < _MAX_PATTERNS and (used := sources(frames, len(stack))) is not None:
            patterns.append(_Pattern([(each, _value(each, registers, stack)) for each in used], frames, cut))
        return frames, cut


def _value(source: Source, registers: dict[int, int], stack: bytes) -> int | None:
    register, slot, on_stack = source
    if slot is None:
        value = registers.get(register)
    else:
        value = int.from_bytes(stack[slot : slot + 8], "little") if 0 <= slot <= len(stack) - 8 else None
    return value - registers[CPU.sp] if on_stack and value is not None else value
