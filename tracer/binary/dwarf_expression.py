"""DWARF expressions, as CFI uses them in PLTs, signal trampolines and frames that realign the stack."""

from __future__ import annotations

import operator
from collections.abc import Callable

from .dwarf_cursor import MASK, Cursor
from .files import BadBinary

_MAX_STEPS = 128


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _comparison(compare: Callable[[int, int], bool]) -> Callable[[int, int], int]:
    return lambda a, b: int(compare(_signed(a), _signed(b)))


_UNARY: dict[int, Callable[[int], int]] = {
    0x19: lambda a: abs(_signed(a)),
    0x1F: operator.neg,
    0x20: operator.invert,
}
_BINARY: dict[int, Callable[[int, int], int]] = {
    0x1A: operator.and_,
    0x1B: lambda a, b: abs(_signed(a)) // abs(_signed(b)) * (-1 if (a ^ b) >> 63 else 1),
    0x1C: operator.sub,
    0x1D: operator.mod,
    0x1E: operator.mul,
    0x21: operator.or_,
    0x22: operator.add,
    0x24: lambda a, b: a << min(b, 64),
    0x25: lambda a, b: a >> min(b, 64),
    0x26: lambda a, b: _signed(a) >> min(b, 64),
    0x27: operator.xor,
    0x29: _comparison(operator.eq),
    0x2A: _comparison(operator.ge),
    0x2B: _comparison(operator.gt),
    0x2C: _comparison(operator.le),
    0x2D: _comparison(operator.lt),
    0x2E: _comparison(operator.ne),
}


def evaluate(
    expression: bytes, registers: dict[int, int], word_at: Callable[[int], int], *initial: int
) -> int | None:
    """Returns an expression's value, or None if it is malformed or needs a value that is unknown.

    `word_at` reads a word of memory, and raises KeyError for one that is unknown.
    """
    cursor, stack = Cursor(expression), list(initial)
    try:
        for _ in range(_MAX_STEPS):
            if not cursor:
                return stack[-1]
            value = _step(cursor, stack, registers, word_at)
            if value is not None:
                stack.append(value & MASK)
    except (BadBinary, LookupError, ZeroDivisionError):
        pass
    return None


def _step(
    cursor: Cursor, stack: list[int], registers: dict[int, int], word_at: Callable[[int], int]
) -> int | None:
    """Runs one operation, and returns what it pushes."""
    op = cursor.byte()
    if 0x70 <= op <= 0x8F:  # breg
        return registers[op - 0x70] + cursor.sleb()
    if 0x30 <= op <= 0x4F:  # lit
        return op - 0x30
    if 0x08 <= op <= 0x0F:  # const1u to const8s
        return (cursor.signed if op & 1 else cursor.unsigned)(1 << (op - 8) // 2)
    if op in _UNARY:
        return _UNARY[op](stack.pop())
    if op in _BINARY:
        return _BINARY[op](stack.pop(-2), stack.pop())
    match op:
        case 0x06:  # deref
            return word_at(stack.pop())
        case 0x10:  # constu
            return cursor.uleb()
        case 0x11:  # consts
            return cursor.sleb()
        case 0x12:  # dup
            return stack[-1]
        case 0x13:  # drop
            stack.pop()
        case 0x14:  # over
            return stack[-2]
        case 0x15:  # pick
            return stack[-1 - cursor.byte()]
        case 0x16:  # swap
            return stack.pop(-2)
        case 0x17:  # rot
            stack[-3:] = stack[-1], stack[-3], stack[-2]
        case 0x23:  # plus_uconst
            return stack.pop() + cursor.uleb()
        case 0x28 | 0x2F:  # bra, skip
            distance = cursor.signed(2)
            if op == 0x2F or stack.pop():
                cursor.at += distance
            if cursor.at < 0:
                raise BadBinary("A DWARF expression jumps out of itself.")
        case 0x92:  # bregx
            return registers[cursor.uleb()] + cursor.sleb()
        case 0x94:  # deref_size
            return word_at(stack.pop()) & (1 << 8 * cursor.byte()) - 1
        case 0x96:  # nop
            pass
        case _:
            raise BadBinary(f"Unknown DWARF operation {op:#x}.")
    return None
