"""Python frames and code objects, as they were copied out of a process."""

from __future__ import annotations

from typing import NamedTuple

from ...tracefile.stdlib import is_threading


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


def is_function(code: Code | None, file: str, *names: str) -> bool:
    """Whether code is that of a function with one of these names, in a file whose path ends like `file`."""
    if code is None or code.name.rpartition(".")[2] not in names:
        return False
    return is_threading(code.file) if file == "threading.py" else code.file.endswith("/" + file)
