"""The layout tables, against each build's own debug information."""

import importlib.util
import subprocess
import sys
from dataclasses import asdict

import pytest
from gilscope.tracer.cpython.layout import ABSENT
from gilscope.tracer.cpython.versions import layout_for
from gilscope.tracer.process import glibc

from tests.cpython.debug_info import offsets_by_gdb
from tests.live.builds import config, headers
from tests.pythons import WITH_DWARF, python_for
from tests.snapshot.stuck import running, target_of

RUNTIME, INTERP, TSTATE = "_PyRuntimeState", "struct _is", "struct _ts"
FRAME, CODE, KEYS = "struct _PyInterpreterFrame|struct _frame", "PyCodeObject", "PyDictKeysObject"
# Each field's struct, and the names that its member has had. The first that exists counts.
MEMBERS = {
    "runtime_finalizing": (RUNTIME, "_finalizing|finalizing"),
    "runtime_gil": (RUNTIME, "ceval.gil"),
    "runtime_tss_key": (RUNTIME, "autoTSSkey._key|gilstate.autoTSSkey._key"),
    "runtime_interpreters": (RUNTIME, "interpreters.head"),
    "interp_gil_pointer": (INTERP, "ceval.gil"),
    "interp_own_gil": (INTERP, "_gil"),
    "interp_next": (INTERP, "next"),
    "interp_threads": (INTERP, "threads.head|tstate_head"),
    "interp_modules": (INTERP, "imports.modules|modules"),
    "gil_cond": ("struct _gil_runtime_state", "cond"),
    "tstate_next": (TSTATE, "next"),
    "tstate_interp": (TSTATE, "interp"),
    "tstate_frame": (TSTATE, "frame|cframe|current_frame"),
    "tstate_thread_id": (TSTATE, "thread_id"),
    "tstate_native_id": (TSTATE, "native_thread_id"),
    "tstate_section": (TSTATE, "critical_section"),
    "tstate_context_version": (TSTATE, "context_ver"),
    "tstate_stack_top": (TSTATE, "datastack_top"),
    "tstate_state": (TSTATE, "state"),
    "interp_world": (INTERP, "stoptheworld"),
    "frame_globals": (FRAME, "f_globals"),
    "code_local_names": (CODE, "co_localsplusnames|co_varnames"),
    "cframe_frame": ("_PyCFrame", "current_frame"),
    "frame_previous": (FRAME, "previous|f_back"),
    "frame_code": (FRAME, "f_executable|f_code"),
    "frame_instruction": (FRAME, "instr_ptr|prev_instr|f_lasti"),
    "frame_is_entry": (FRAME, "is_entry"),
    "frame_owner": (FRAME, "owner"),
    "frame_tlbc": (FRAME, "tlbc_index"),
    "frame_locals": (FRAME, "localsplus|f_localsplus"),
    "frame_values": (FRAME, "f_valuestack"),
    "frame_block_count": (FRAME, "f_iblock"),
    "frame_blocks": (FRAME, "f_blockstack"),
    "code_name": (CODE, "co_name"),
    "code_qualname": (CODE, "co_qualname|co_name"),
    "code_file": (CODE, "co_filename"),
    "code_first_line": (CODE, "co_firstlineno"),
    "code_line_table": (CODE, "co_linetable|co_lnotab"),
    "code_bytecode": (CODE, "co_code_adaptive"),
    "code_tlbc": (CODE, "co_tlbc"),
    "code_locals_count": (CODE, "co_nlocalsplus"),
    "code_stack_size": (CODE, "co_stacksize"),
    "code_handlers": (CODE, "co_exceptiontable"),
    "object_type": ("PyObject", "ob_type"),
    "var_size": ("PyVarObject", "ob_size"),
    "bytes_data": ("PyBytesObject", "ob_sval"),
    "tuple_items": ("PyTupleObject", "ob_item"),
    "int_digits": ("PyLongObject", "long_value.ob_digit|ob_digit"),
    "str_length": ("PyASCIIObject", "length"),
    "str_state": ("PyASCIIObject", "state"),
    "str_ascii_data": ("PyCompactUnicodeObject", "utf8_length"),
    "str_compact_data": ("PyUnicodeObject", "data"),
    "type_name": ("PyTypeObject", "tp_name"),
    "type_base": ("PyTypeObject", "tp_base"),
    "type_flags": ("PyTypeObject", "tp_flags"),
    "type_dict_offset": ("PyTypeObject", "tp_dictoffset"),
    "type_cached_keys": ("PyHeapTypeObject", "ht_cached_keys"),
    "dict_keys": ("PyDictObject", "ma_keys"),
    "dict_values": ("PyDictObject", "ma_values"),
    "keys_size": (KEYS, "dk_size"),
    "keys_log2_index_bytes": (KEYS, "dk_log2_index_bytes"),
    "keys_kind": (KEYS, "dk_kind"),
    "keys_count": (KEYS, "dk_nentries"),
    "keys_indices": (KEYS, "dk_indices"),
    "module_dict": ("PyModuleObject", "md_dict"),
    "function_method": ("PyCFunctionObject", "m_ml"),
    "function_self": ("PyCFunctionObject", "m_self"),
    "descriptor_method": ("PyMethodDescrObject", "d_method"),
    "lock_semaphore": ("lockobject", "lock_lock"),
    "lock_mutex": ("lockobject", "lock"),
    "rlock_semaphore": ("rlockobject", "rlock_lock"),
    "rlock_mutex": ("rlockobject", "lock.mutex"),
    "rlock_owner": ("rlockobject", "rlock_owner|lock.thread"),
    "rlock_count": ("rlockobject", "rlock_count|lock.level"),
    "buffered_lock": ("buffered", "lock"),
    "buffered_owner": ("buffered", "owner"),
}
# These exist in some builds where the layout has no use for them.
MAY_BE_LEFT_OUT = {
    "tstate_state",
    "interp_world",
    "tstate_section",
    "frame_owner",
    "type_dict_offset",
    "type_cached_keys",
}
# No struct has these. Reading threads' names proves them.
NO_MEMBER = {
    "object_dict_before",
    "object_values_before",
    "object_inline_values",
    "values_items",
    "str_kind_shift",
}


@pytest.mark.parametrize("build", WITH_DWARF)
def test_the_table_agrees_with_dwarf_and_with_the_builds_own_offsets(build):
    with (
        running(python_for(build), "-c", "print('ready', flush=True); input()") as process,
        target_of(process.pid) as target,
    ):
        interpreter = target.interpreter
    table = layout_for(interpreter.version, interpreter.free_threaded)
    assert interpreter.layout == table
    assert set(asdict(table)) == set(MEMBERS) | NO_MEMBER

    found = offsets_by_gdb(interpreter.module.binary.path, MEMBERS)
    ours = {name: at for name, at in asdict(table).items() if name in MEMBERS and at != ABSENT}
    assert ours == {name: at for name, at in found.items() if name in ours or name not in MAY_BE_LEFT_OUT}


RUNTIME_STRUCTS = """
#define Py_BUILD_CORE
#include <Python.h>
#include <internal/pycore_pystate.h>
#if PY_VERSION_HEX >= 0x03090000
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#endif
_PyRuntimeState runtime;
struct _is interpreter;
struct _ts thread;
"""


@pytest.mark.full
@pytest.mark.parametrize("build", WITH_DWARF)
def test_the_table_for_arm64_agrees_with_the_headers_compiled_for_it(tmp_path, monkeypatch, build):
    python, zig = python_for(build), [sys.executable, "-m", "ziglang"]
    (tmp_path / "structs.c").write_text(RUNTIME_STRUCTS)
    (tmp_path / "crypt.h").touch()  # 3.8 includes it, and zig has none
    includes = ["-I.", *(headers(python) + folder for folder in ("", "/internal", "/internal/mimalloc"))]
    options = ["-target", "aarch64-linux-gnu", "-g", "-w", "-c", "structs.c", "-o", "structs.o"]
    subprocess.run([*zig, "cc", *includes, *options], cwd=tmp_path, check=True)
    subprocess.run([*zig, "ld.lld", "-shared", "structs.o", "-o", "structs.so"], cwd=tmp_path, check=True)
    found = offsets_by_gdb(tmp_path / "structs.so", MEMBERS)

    monkeypatch.setattr(glibc, "MUTEX_BYTES", 48)
    spec = importlib.util.find_spec(layout_for.__module__)
    spec.loader.exec_module(tables := importlib.util.module_from_spec(spec))
    table = asdict(tables.layout_for(config(python)["version"], build.endswith("t")))
    ours = {
        name: at
        for name, at in table.items()
        if name.startswith(("runtime_", "interp_", "gil_", "tstate_")) and at != ABSENT
    }
    assert ours == {name: found.get(name) for name in ours}


@pytest.mark.parametrize("minor", [pytest.param(minor, marks=pytest.mark.matrix) for minor in (14, 15)])
def test_the_free_threaded_table_agrees_with_the_headers(tmp_path, minor):
    """3.14t shows that this method agrees with a real build."""
    python = python_for(f"conda-3.{minor}")
    source = f"{RUNTIME_STRUCTS}#include <internal/pycore_interpframe.h>\n#include <internal/pycore_dict.h>\n"
    (tmp_path / "structs.c").write_text(source)
    includes = [headers(python) + folder for folder in ("", "/internal", "/internal/mimalloc")]
    options = "-DPy_GIL_DISABLED", "-g", "-fno-eliminate-unused-debug-types", "-w", "-shared", "-fPIC"
    subprocess.run(["gcc", *includes, *options, "structs.c", "-o", "structs.so"], cwd=tmp_path, check=True)
    found = offsets_by_gdb(tmp_path / "structs.so", MEMBERS)

    table = asdict(layout_for((3, minor, 0), True))
    in_headers = [
        name for name in MEMBERS if not name.startswith(("lock_", "rlock_", "buffered_", "module_"))
    ]
    ours = {name: table[name] for name in in_headers if table[name] != ABSENT}
    assert ours == {name: found.get(name) for name in ours}


@pytest.mark.parametrize(
    ("version", "free_threaded"),
    [((3, 7, 9), False), ((3, 16, 0), False), ((4, 8, 0), False), ((3, 12, 0), True)],
)
def test_other_versions_have_no_layout(version, free_threaded):
    assert layout_for(version, free_threaded) is None
