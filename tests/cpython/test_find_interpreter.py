"""Finding the interpreter from the files alone, and refusing the ones that can't be read."""

import ast
import ctypes
import os
import platform
import struct
import subprocess
import threading
from dataclasses import replace

import pytest
from gilscope.tracer.cpython import debug_offsets
from gilscope.tracer.cpython.interpreter import thread_local
from gilscope.tracer.process.live import LiveMemory
from gilscope.tracer.process.live_space import LiveAddressSpace

from gilscope.base.errors import UnsupportedError
from tests.pythons import BUILDS, build, python_for
from tests.snapshot.stuck import running, settled, target_of

TELL = """
import ctypes, sys, sysconfig, threading
state = ctypes.pythonapi.PyThreadState_Get
state.restype = ctypes.c_void_p
print("ready")
free = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
print((sys.version.split()[0], free, id(True), threading.get_ident(), state()), flush=True)
input()
"""
EMBED = r"""
#include <Python.h>
int main(void) {
    printf("ready\n%zu\n", (size_t)Py_True), fflush(stdout), getchar();
    Py_Initialize();
    return PyRun_SimpleString("def hosted():\n print(id(True), flush=True); input()\nhosted()");
}
"""
WAIT = '#include <stdio.h>\nint main(void) { puts("ready"); fflush(stdout); return getchar(); }\n'


def compile_c(folder, source, *flags):
    subprocess.run(
        ["gcc", "-xc", "-", "-xnone", "-o", folder / "program", *flags], input=source, text=True, check=True
    )
    return folder / "program"


@pytest.mark.parametrize("name", BUILDS)
def test_the_interpreter_agrees_with_what_python_says_of_itself(name):
    with running(python_for(name), "-c", TELL) as process, target_of(process.pid) as target:
        version, free_threaded, true, pthread, state = ast.literal_eval(process.stdout.readline().decode())
        found = target.interpreter
        assert (found.version_text, found.free_threaded, found.true_address) == (version, free_threaded, true)
        with LiveMemory(process.pid) as memory:
            key = memory.u32(found.runtime + found.layout.runtime_tss_key) if found.version < (3, 15) else 0
            assert memory.u32(pthread + found.libc.tid_offset) == process.pid
            assert memory.u64(pthread - found.libc.pthread_offset + found.tstate_slot + 16 * key) == state


@pytest.mark.skipif(platform.machine() != "x86_64", reason="arm64's TLS descriptors are not followed")
def test_a_librarys_thread_local_is_found_in_both_dynamic_models(tmp_path):
    """As 3.15's thread state must be, where libpython is shared."""
    source = "__thread long before = 1, own = 1009; long get(void) { return own; } void set(void) { own++; }"
    for model in ("global-dynamic", "local-dynamic"):
        flags = "-O2", "-shared", "-fPIC", f"-ftls-model={model}"
        path = compile_c(tmp_path, source, *flags).rename(tmp_path / f"{model}.so")
        assert ctypes.CDLL(str(path)).get() == 1009
        space = LiveAddressSpace(os.getpid())
        space.refresh(0)
        (module,) = (each for each in space.modules if each.binary.name == path.name)
        slot, index = thread_local(module, "get")
        with LiveMemory(os.getpid()) as memory:
            block = memory.u64(memory.u64(threading.get_ident() + 8) + 16 * memory.u64(index))
            assert memory.u64(block + memory.u64(index + 8) + slot) == 1009


@pytest.mark.parametrize("size", [8, 100_000], ids=["in static TLS", "too large for it"])
def test_a_librarys_thread_local_is_found_through_a_descriptor(tmp_path, size):
    source = f"__thread char pad[{size}]; __thread long own = 1009; long get(void) {{ return own; }}"
    path = compile_c(tmp_path, source, "-O2", "-shared", "-fPIC", "-mtls-dialect=gnu2")
    assert ctypes.CDLL(str(path)).get() == 1009
    space = LiveAddressSpace(os.getpid())
    space.refresh(0)
    (module,) = (each for each in space.modules if each.binary.path == str(path))
    slot, index = thread_local(module, "get")
    assert index & 1
    with LiveMemory(os.getpid()) as memory:  # as bpf/python.h does
        pointer, argument = threading.get_ident(), ctypes.c_int64(memory.u64(index + 7)).value
        assert (argument < 0) == (size == 8)
        if argument < 0:
            address = pointer + argument
        else:
            address = memory.u64(memory.u64(pointer + 8) + 16 * memory.u64(argument)) + memory.u64(
                argument + 8
            )
        assert memory.u64(address + slot) == 1009


@pytest.mark.parametrize("name", [build("pyenv-3.9"), build("pyenv-3.13")])
def test_an_embedded_python_is_found_before_it_is_initialized(name, tmp_path):
    config = [f"{python_for(name)}3-config", "--includes", "--ldflags", "--embed"]
    flags = subprocess.check_output(config, text=True).split()
    paths = [f"-Wl,-rpath,{flag[2:]}" for flag in flags if flag.startswith("-L")]
    # Without PIE, the program gets its own copy of Py_True.
    with (
        running(compile_c(tmp_path, EMBED, "-fno-pie", "-no-pie", *flags, *paths)) as process,
        target_of(process.pid) as target,
    ):
        assert target.interpreter.module.binary.name.startswith("libpython")
        assert target.interpreter.true_address == int(process.stdout.readline())
        process.stdin.write(b"\n")
        process.stdin.flush()
        assert target.interpreter.true_address == int(process.stdout.readline())
        view = settled(target)
    (thread,) = view.threads
    assert [frame.function for frame in view.python(thread)] == ["hosted", "<module>"]


def python_like(version, more=""):
    common = "void Py_GetVersion(void) {} char _PyRuntime[1024], _Py_TrueStruct;"
    return f"{common} const long Py_Version = {version}; {more}"


@pytest.mark.parametrize(
    ("source", "flag", "refusal"),
    [
        (python_like("0x031000f0"), "-rdynamic", r"CPython 3\.16\.0,"),
        (python_like("0x030f00a2"), "-rdynamic", r"CPython 3\.15\.0a2, a pre-release"),
        (python_like("0x030d01f0"), "-rdynamic", r"CPython 3\.13\.1 with an unknown layout"),
        (python_like("0x030b01f0", "int PyModule_Create2TraceRefs;"), "-rdynamic", "Py_TRACE_REFS"),
        (python_like("0x030b01f0"), "-static", "statically linked"),
        ("void pypy_main_startup(void) {}", "-rdynamic", "PyPy"),
        ('char runtime[8] __attribute__((section(".PyRuntime"))) = {1};', "-s", "without its symbols"),
    ],
    ids=["3.16", "alpha", "no-offsets", "trace-refs", "static", "pypy", "hidden"],
)
def test_a_program_with_the_signs_of_an_unsupported_python_is_refused_by_name(
    tmp_path, source, flag, refusal
):
    with (
        running(compile_c(tmp_path, WAIT + source, flag)) as process,
        pytest.raises(UnsupportedError, match=refusal),
        target_of(process.pid),
    ):
        pass


@pytest.mark.parametrize("name", [build("conda-3.14")])
def test_a_builds_own_offsets_win_unless_their_table_has_another_shape(name):
    with running(python_for(name), "-c", TELL) as process, target_of(process.pid) as target:
        found = target.interpreter
        raw = found.module.binary.read(found.runtime - found.module.bias, debug_offsets.SIZE_BYTES)
    moved = raw[:32] + struct.pack("<Q", 4096) + raw[40:]
    assert debug_offsets.overlay(found.layout, 14, moved) == replace(found.layout, runtime_finalizing=4096)
    assert debug_offsets.overlay(found.layout, 14, raw[:64] + bytes(8) + raw[64:]) is None
