"""Hashes the values in a Python frame, so that two visits to one instruction can be told apart."""

from __future__ import annotations

from ..process.memory import Unreadable
from .frames import PythonFrame
from .layout import ABSENT
from .objects import words
from .runtime import Runtime

_MAX_SLOTS = 128
_ITERATORS = ("enumerate", "count", "islice", "reversed", "repeat")
_WRAPPERS = ("zip", "map", "filter")
_NUMBER_BYTES = {"int": 12, "float": 8}  # a new one often takes the address of the one before
_ITERATOR_BYTES = 16  # every built-in iterator over a sequence has its position in these
_LONG_ITERATOR_BYTES = 32  # one over a dict or a set has it further on
_MAX_NESTING = 3


def fingerprint(runtime: Runtime, frame: PythonFrame, *, iterators_only: bool = False) -> int:
    """Returns a hash of a frame's variables and value stack, and of the numbers and iterators in them."""
    try:
        slots = _slots(runtime, frame)
    except Unreadable:
        return 0
    contents = [_contents(runtime, slot, _MAX_NESTING, numbers=not iterators_only) for slot in slots]
    return hash((() if iterators_only else slots, *filter(None, contents)))


def _slots(runtime: Runtime, frame: PythonFrame) -> tuple[int, ...]:
    layout, memory = runtime.layout, runtime.memory
    code, start = runtime.code_of(frame), frame.address + layout.frame_locals
    if layout.frame_values != ABSENT:
        variables = (memory.u64(frame.address + layout.frame_values) - start) // 8
    else:
        variables = memory.u32(code + layout.code_locals_count)
    count = min(max(variables, 0) + memory.u32(code + layout.code_stack_size), _MAX_SLOTS)
    return words(memory.read(start, 8 * count))


def _contents(runtime: Runtime, slot: int, nesting: int, *, numbers: bool) -> bytes:
    """Returns the bytes that change when a number or an iterator does. They are only ever hashed."""
    address = slot & ~1  # the tag of a borrowed reference
    if address <= 0xFFFF or address % 8 or not nesting:
        return b""
    name = runtime.objects.type_name(address).removeprefix("itertools.")
    body = address + runtime.layout.object_type + 8
    if name in _NUMBER_BYTES:
        return runtime.memory.read_upto(body, _NUMBER_BYTES[name]) if numbers else b""
    if name in _WRAPPERS or (name == "tuple" and nesting < _MAX_NESTING):
        inner = words(runtime.memory.read_upto(body, _LONG_ITERATOR_BYTES))
        return b"".join(_contents(runtime, each, nesting - 1, numbers=False) for each in inner)
    if name.endswith("iterator") or name in _ITERATORS:
        is_long = name.startswith(("dict", "set"))
        return runtime.memory.read_upto(body, _LONG_ITERATOR_BYTES if is_long else _ITERATOR_BYTES)
    return b""
