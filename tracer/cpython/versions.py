"""The Layout of each supported CPython, on 64-bit Linux. A version is what it changed from the last.

tests/cpython/test_layout_tables.py checks every number against the builds' own debug information.
"""

from __future__ import annotations

from dataclasses import replace

from ..process.glibc import MUTEX_BYTES
from .layout import ABSENT, Layout

# The GIL's two mutexes, whose size depends on the CPU. The stop-the-world state lies behind them, and so
# does the gilstate key to 3.11.
_GIL_MUTEXES_BYTES = 2 * MUTEX_BYTES

_3_8 = Layout(
    runtime_finalizing=16,
    runtime_gil=1152,
    runtime_tss_key=1316 + _GIL_MUTEXES_BYTES,
    runtime_interpreters=32,
    interp_gil_pointer=ABSENT,
    interp_own_gil=ABSENT,
    interp_next=0,
    interp_threads=8,
    interp_modules=56,
    gil_cond=32,
    tstate_next=8,
    tstate_interp=16,
    tstate_frame=24,
    cframe_frame=ABSENT,
    tstate_thread_id=176,
    tstate_native_id=ABSENT,
    tstate_section=ABSENT,
    tstate_context_version=248,
    tstate_stack_top=ABSENT,
    tstate_state=ABSENT,
    interp_world=ABSENT,
    frame_globals=48,
    frame_previous=24,
    frame_code=32,
    frame_instruction=104,
    frame_is_entry=ABSENT,
    frame_owner=ABSENT,
    frame_tlbc=ABSENT,
    frame_locals=360,
    frame_values=64,
    frame_block_count=112,
    frame_blocks=120,
    code_name=112,
    code_qualname=112,
    code_file=104,
    code_first_line=40,
    code_line_table=120,
    code_bytecode=ABSENT,
    code_tlbc=ABSENT,
    code_locals_count=ABSENT,
    code_local_names=72,
    code_stack_size=32,
    code_handlers=ABSENT,
    object_type=8,
    var_size=16,
    bytes_data=32,
    tuple_items=24,
    int_digits=24,
    str_length=16,
    str_state=32,
    str_kind_shift=2,
    str_ascii_data=48,
    str_compact_data=72,
    type_name=24,
    type_flags=168,
    type_base=256,
    type_dict_offset=288,
    type_cached_keys=ABSENT,
    object_dict_before=ABSENT,
    object_values_before=ABSENT,
    object_inline_values=ABSENT,
    values_items=0,
    dict_keys=32,
    dict_values=40,
    keys_size=8,
    keys_log2_index_bytes=ABSENT,
    keys_kind=ABSENT,
    keys_count=32,
    keys_indices=40,
    module_dict=16,
    function_method=16,
    function_self=24,
    descriptor_method=40,
    lock_semaphore=16,
    lock_mutex=ABSENT,
    rlock_semaphore=16,
    rlock_mutex=ABSENT,
    rlock_owner=24,
    rlock_count=32,
    buffered_lock=104,
    buffered_owner=112,
)
_3_9 = replace(_3_8, runtime_gil=352, runtime_tss_key=508 + _GIL_MUTEXES_BYTES, interp_modules=856)
_3_10 = replace(_3_9, frame_instruction=96, frame_block_count=104, frame_blocks=112, frame_locals=352)
_3_11 = replace(
    _3_10,
    runtime_finalizing=24,
    runtime_gil=360,
    runtime_tss_key=516 + _GIL_MUTEXES_BYTES,
    runtime_interpreters=40,
    interp_threads=16,
    interp_modules=888,
    tstate_frame=56,
    cframe_frame=8,
    tstate_thread_id=152,
    tstate_native_id=160,
    tstate_context_version=232,
    tstate_stack_top=304,
    frame_globals=8,
    frame_previous=48,
    frame_instruction=56,
    frame_is_entry=68,
    frame_locals=72,
    frame_values=ABSENT,
    frame_block_count=ABSENT,
    frame_blocks=ABSENT,
    code_name=120,
    code_qualname=128,
    code_file=112,
    code_first_line=72,
    code_line_table=136,
    code_bytecode=184,
    code_locals_count=76,
    code_local_names=96,
    code_stack_size=68,
    code_handlers=40,
    type_dict_offset=ABSENT,
    type_cached_keys=872,
    object_dict_before=24,
    object_values_before=32,
    keys_size=ABSENT,
    keys_log2_index_bytes=9,
    keys_kind=10,
    keys_count=24,
    keys_indices=32,
)
_3_12 = replace(
    _3_11,
    runtime_gil=ABSENT,
    runtime_tss_key=1548,
    interp_gil_pointer=384,
    interp_own_gil=1040,
    interp_threads=72,
    interp_modules=944,
    cframe_frame=0,
    tstate_thread_id=136,
    tstate_native_id=144,
    tstate_context_version=216,
    tstate_stack_top=240,
    frame_globals=24,
    frame_previous=8,
    frame_code=0,
    frame_is_entry=ABSENT,
    frame_owner=70,
    code_first_line=68,
    code_bytecode=192,
    code_locals_count=72,
    code_stack_size=64,
    str_ascii_data=40,
    str_compact_data=56,
    type_cached_keys=880,
    object_values_before=ABSENT,
)
_3_13 = replace(
    _3_12,
    runtime_finalizing=608,
    runtime_tss_key=2164,
    runtime_interpreters=632,
    interp_gil_pointer=16,
    interp_own_gil=7752,
    interp_next=7264,
    interp_threads=7344,
    interp_modules=7656,
    tstate_frame=72,
    cframe_frame=ABSENT,
    tstate_thread_id=152,
    tstate_native_id=160,
    code_bytecode=200,
    object_inline_values=16,
    values_items=8,
)
_3_13_1 = replace(_3_13, lock_semaphore=ABSENT, lock_mutex=16)  # gh-117721
_3_14 = replace(
    _3_13_1,
    runtime_finalizing=784,
    runtime_tss_key=2340,
    runtime_interpreters=808,
    interp_own_gil=7784,
    interp_next=7272,
    interp_modules=7688,
    frame_owner=74,
    frame_locals=80,
    code_bytecode=208,
    tuple_items=32,
    rlock_semaphore=ABSENT,
    rlock_mutex=16,
)
_3_15 = replace(
    _3_14,
    runtime_finalizing=912,
    runtime_tss_key=ABSENT,
    runtime_interpreters=936,
    interp_own_gil=7736,
    interp_next=7264,
    interp_threads=7336,
    interp_modules=7592,
    tstate_thread_id=176,
    tstate_native_id=184,
    tstate_context_version=240,
    tstate_stack_top=264,
    type_cached_keys=888,
)

# The fields of Python objects, which lie behind a PyObject header.
_IN_OBJECTS = (
    *("code_", "object_type", "object_inline_values", "var_", "bytes_", "tuple_", "int_", "type_", "dict_"),
    *("str_length", "str_state", "str_ascii_data", "str_compact_data", "module_", "function_"),
    *("descriptor_", "lock_", "rlock_", "buffered_"),
)


def _free_threaded(layout: Layout, **changes: int) -> Layout:
    """Returns a layout without the GIL, where an object's header is 16 bytes longer and has no GC links."""
    moved = {
        name: offset + 16
        for name in Layout.__dataclass_fields__
        if name.startswith(_IN_OBJECTS) and (offset := getattr(layout, name)) != ABSENT
    }
    return replace(layout, **(moved | {"gil_cond": 40, "object_dict_before": 8} | changes))


_3_13T = {
    "interp_own_gil": 7760,
    "interp_modules": 7664,
    "interp_world": 10664 + _GIL_MUTEXES_BYTES,
    "tstate_section": 176,
    "tstate_state": 40,
}
_3_14T = {
    "interp_own_gil": 7808,
    "interp_modules": 7712,
    "interp_world": 10768 + _GIL_MUTEXES_BYTES,
    "tstate_state": 44,
    "tstate_section": 176,
    "frame_tlbc": 72,
    "frame_owner": 78,
    "code_tlbc": 224,
    "code_bytecode": 232,
    "str_kind_shift": 8,
}
_3_15T = _3_14T | {
    "interp_own_gil": 7736,
    "interp_modules": 7592,
    "interp_world": 10720 + _GIL_MUTEXES_BYTES,
    "tstate_state": 48,
    "tstate_section": 200,
}

# By minor version and whether it is free-threaded: the layouts, each with the first patch that has it.
_LAYOUTS = {
    (8, False): {0: _3_8},
    (9, False): {0: _3_9},
    (10, False): {0: _3_10},
    (11, False): {0: _3_11},
    (12, False): {0: _3_12},
    (13, False): {0: _3_13, 1: _3_13_1},
    (14, False): {0: _3_14},
    (15, False): {0: _3_15},
    (13, True): {0: _free_threaded(_3_13, **_3_13T), 1: _free_threaded(_3_13_1, **_3_13T)},
    (14, True): {0: _free_threaded(_3_14, **_3_14T)},
    (15, True): {0: _free_threaded(_3_15, **_3_15T)},
}
SUPPORTED = "CPython 3.8 to 3.15, and free-threaded 3.13 to 3.15"


def layout_for(version: tuple[int, int, int], free_threaded: bool) -> Layout | None:
    """Returns the layout of a version, or None if it is not supported."""
    major, minor, patch = version
    rows = _LAYOUTS.get((minor, free_threaded)) if major == 3 else None
    return rows[max(first for first in rows if first <= patch)] if rows else None
