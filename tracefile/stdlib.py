"""Tells files of the traced Python's standard library by their paths, whichever Python reads the trace."""

from __future__ import annotations

import re

# Installed, zipped, in CPython's source tree, or frozen into a program. bpf/python.h repeats this.
_THREADING = re.compile(r"(^|python3\.\d+t?/|\.zip/|/Lib/)threading\.py$")
# Installed, or in CPython's build tree.
_EXTENSION = re.compile(r"/lib-dynload/|/build/lib\.linux-\w+-3\.\d+[-\w]*/")


def is_threading(file: str) -> bool:
    """Returns whether this is the standard library's threading.py, and not a package's."""
    return file.endswith("threading.py") and bool(_THREADING.search(file))


def is_standard_extension(path: str) -> bool:
    """Returns whether a shared library is one of the standard library's modules."""
    return bool(_EXTENSION.search(path))
