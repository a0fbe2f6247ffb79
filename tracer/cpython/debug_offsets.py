"""_Py_DebugOffsets, in which CPython 3.13 and later describe their own layout.

It opens _PyRuntime and is initialized statically, so the file has it. Its own layout changes with
each minor version: groups of 64-bit words, of which the first is the size of the struct described.
"""

from __future__ import annotations

import struct
from dataclasses import replace

from .layout import ABSENT, Layout

SIZE_BYTES = 1024  # enough for every group that is read
_COOKIE = b"xdebugpy"
_HEADER_WORDS = 3  # cookie, version, free_threaded

# Each group's length in words, on 3.13, 3.14 and 3.15.
_GROUPS = {
    "runtime": (3, 3, 3),
    "interp": (13, 16, 16),
    "tstate": (9, 9, 16),
    "exception": (0, 0, 1),
    "frame": (6, 8, 8),
    "code": (10, 11, 11),
    "object": (2, 2, 2),
}
# Each field's index in the group that its name starts with, on those versions.
_FIELDS = {
    "runtime_finalizing": (1, 1, 1),
    "runtime_interpreters": (2, 2, 2),
    "interp_next": (2, 2, 2),
    "interp_threads": (3, 3, 3),
    "interp_modules": (5, 6, 6),
    "interp_gil_pointer": (8, 9, 9),
    "interp_own_gil": (9, 10, 10),
    "tstate_next": (2, 2, 2),
    "tstate_interp": (3, 3, 3),
    "tstate_frame": (4, 4, 4),
    "tstate_thread_id": (5, 5, 8),
    "tstate_native_id": (6, 6, 9),
    "frame_previous": (1, 1, 1),
    "frame_code": (2, 2, 2),
    "frame_instruction": (3, 3, 3),
    "frame_locals": (4, 4, 4),
    "frame_owner": (5, 5, 5),
    "frame_tlbc": (ABSENT, 7, 7),
    "code_file": (1, 1, 1),
    "code_name": (2, 2, 2),
    "code_qualname": (3, 3, 3),
    "code_line_table": (4, 4, 4),
    "code_first_line": (5, 5, 5),
    "code_bytecode": (9, 9, 9),
    "code_tlbc": (ABSENT, 10, 10),
    "object_type": (1, 1, 1),
}


def is_free_threaded(raw: bytes) -> bool:
    return raw.startswith(_COOKIE) and any(raw[16:24])


def overlay(layout: Layout, minor: int, raw: bytes) -> Layout | None:
    """Returns the layout with the build's own offsets, or None if their table has an unknown shape."""
    if len(raw) < SIZE_BYTES or not raw.startswith(_COOKIE):
        return None
    words = struct.unpack_from(f"<{SIZE_BYTES // 8}Q", raw)
    column = minor - 13
    starts, position = {}, _HEADER_WORDS
    for group, lengths in _GROUPS.items():
        starts[group] = position
        position += lengths[column]
    found = {}
    for name, indexes in _FIELDS.items():
        if getattr(layout, name) != ABSENT:
            start = starts[name.partition("_")[0]]
            found[name] = words[start + indexes[column]]
            if found[name] >= min(words[start], 1 << 24):
                return None
    # The object header is part of the ABI, and its group is the last read: a word added to any group
    # before it shows here.
    if (found["object_type"], words[starts["object"]]) != (layout.object_type, layout.var_size):
        return None
    return replace(layout, **found)
