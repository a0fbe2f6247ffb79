"""Tells from a program's file alone whether it runs Python, quickly enough to ask at every exec."""

from __future__ import annotations

import os
from contextlib import closing, suppress
from pathlib import Path

from .files import BadBinary, File
from .headers import ElfHeaders

_DT_STRTAB, _DT_STRSZ = 5, 10
# Among the names that the loader reads: the program has an interpreter in it, or needs one as a library.
_MARKS = b"Py_GetVersion\0", b"libpython2", b"libpython3", b"pypy_main_startup\0", b"libpypy"
_known: dict[tuple[int, ...], bool] = {}  # by the file's identity


def is_python_program(path: str) -> bool:
    """Returns whether a program has an interpreter once it is loaded. One that uses dlopen has none yet."""
    with suppress(OSError):
        if (program := Path(path)).is_file():
            with closing(File(os.open(program, os.O_RDONLY))) as file:
                if file.identity not in _known:
                    _known[file.identity] = _has_interpreter(file)
                return _known[file.identity]
    return False


def _has_interpreter(file: File) -> bool:
    try:
        elf = ElfHeaders(file, "")
    except BadBinary:
        return False
    names = elf.read(elf.dynamic.get(_DT_STRTAB, 0), elf.dynamic.get(_DT_STRSZ, 0))
    return any(mark in names for mark in _MARKS) or elf.section(".PyRuntime") is not None
