"""Reads the structs and constants of bpf/gilscope.h and bpf/preload/shared.h, their only definition."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path
from typing import Any

from ... import bpf

BPF_FOLDER = Path(bpf.__file__).parent

_HEADERS = "".join((BPF_FOLDER / name).read_text() for name in ("gilscope.h", "preload/shared.h"))
_SOURCE = re.sub(r"/\*.*?\*/", "", _HEADERS, flags=re.S)

# The header's defines and enumerators, by name.
CONSTANTS = {name: int(value) for name, value in re.findall(r"\b([A-Z][A-Z_]+)(?: =)? (\d+)\b", _SOURCE)}

_TYPES: dict[str, Any] = {
    "char": ctypes.c_char,
    "u8": ctypes.c_uint8,
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "s32": ctypes.c_int32,
    "s64": ctypes.c_int64,
}
for _name, _body in re.findall(r"^struct (\w+) \{(.*?)^\};", _SOURCE, re.M | re.S):
    _fields = [
        (field, _TYPES[kind] * (CONSTANTS.get(count) or int(count)) if count else _TYPES[kind])
        for kind, field, count in re.findall(r"(\w+) (\w+)(?:\[(\w+)\])?;", _body)
    ]
    _TYPES[_name] = type(_name, (ctypes.Structure,), {"_fields_": _fields})


def struct(name: str) -> Any:
    """Returns the ctypes class of the header's struct with this name."""
    return _TYPES[name]
