"""A stack as it was copied out of a process, before any of it has a name."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...tracefile.events import Type
from ...tracefile.kinds import Kind
from ..cpython.frames import PythonFrame


@dataclass(slots=True)
class Capture:
    site: int
    time: int
    type: Type
    kind: Kind = Kind.NONE
    registers: dict[int, int] = field(default_factory=dict)  # by DWARF number; empty: no native frames
    stack_start: int = 0
    stack: bytes = b""
    frames: list[PythonFrame] = field(default_factory=list)  # innermost first
    cut: bool = False  # there were more Python frames
    futex_op: int | None = None
    futex_value: int = 0
    sections: tuple[int, ...] = ()  # addresses of the PyCriticalSection structs, which lie on the stack
    text: str | None = None  # a mangled type's name, or a module's
