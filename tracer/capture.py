"""A stack as it was copied out of a process, before any of it has a name."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..tracefile.events import Kind, Type


class Code(NamedTuple):
    name: str  # qualified, where the version has that
    file: str
    first_line: int
    line_table: bytes  # may be cut short


class PythonFrame(NamedTuple):
    code: Code | None  # None for an interpreter's own entry frame, or if it could not be read
    instruction: int  # f_lasti as stored (to 3.10), or the pointer's distance in bytes from the bytecode
    address: int  # of the frame. From 3.12, an entry frame lies on the C stack.
    entry: bool  # is_entry on 3.11; from 3.12, an owner of 3 or more; always, before 3.11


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
