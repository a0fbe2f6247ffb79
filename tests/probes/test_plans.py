"""What each level's plan holds, on real binaries. These only read files and need no privileges."""

import platform
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from gilscope.tracefile.levels import Level
from gilscope.tracer.binary.disassembly import Disassembly
from gilscope.tracer.binary.elf import Binary
from gilscope.tracer.cpython.builtin_types import BuiltinTypes
from gilscope.tracer.cpython.interpreter import find_interpreter
from gilscope.tracer.sources.ebpf.sites import plan
from gilscope.tracer.sources.ops import Op

from gilscope.base.errors import UnsupportedError
from tests.probes.hits import PROGRAMS, compile_program, started
from tests.pythons import BUILDS, build, python_for

IDLE = ("-uSc", "print(); input()")


def interpreter_of(python):
    with started(python, *IDLE) as child:
        return find_interpreter(child.space)


def ops(probes):
    return {probe.op for probe in probes}


def test_the_gils_signal_is_probed_at_level_gil_only():
    interpreter = interpreter_of(sys.executable)
    waits, gil, locks = (
        [probe for m in interpreter.libc.modules for probe in plan.libc_probes(m.binary, interpreter, level)]
        for level in Level
    )
    assert ops(waits) == {Op.THREAD_EXIT, Op.SIGACTION, Op.MESSAGE}
    assert ops(gil) == {Op.THREAD_EXIT, Op.SIGACTION, Op.MESSAGE, Op.COND_SIGNAL}
    assert set(gil) - set(locks) == {probe for probe in gil if probe.op is Op.COND_SIGNAL}


def test_releases_and_results_are_attached_before_acquires():
    interpreter = interpreter_of(sys.executable)
    probes = plan.libc_probes(interpreter.libc.modules[-1].binary, interpreter, Level.LOCKS)
    order = [probe.op for probe in probes]
    ends = {Op.RESULT, Op.MUTEX_UNLOCK, Op.COND_WAIT, Op.RW_UNLOCK, Op.SEM_POST, Op.ONCE_DONE}
    beginnings = (Op.MUTEX_LOCK, Op.MUTEX_TRY, Op.RW_READ, Op.RW_WRITE, Op.SEM_WAIT, Op.ONCE)
    first_beginning = min(map(order.index, beginnings))
    assert ends <= set(order[:first_beginning])
    assert not ends & set(order[first_beginning:])
    assert len({probe.offset for probe in probes}) == len(probes)


@pytest.mark.parametrize("name", BUILDS)
def test_each_level_adds_its_ops_to_the_interpreter(name):
    interpreter = interpreter_of(python_for(name))
    waits, gil, locks = (plan.python_probes(interpreter, level) for level in Level)
    free = interpreter.free_threaded
    assert ops(waits) == {Op.NATIVE_ID} | ({Op.STOP_WORLD, Op.START_WORLD, Op.WARN_FORMAT} if free else set())
    assert ops(gil) - ops(waits) == {Op.ENSURE, Op.ENSURE_RELEASE} | (
        {Op.SUSPEND, Op.RESUME} if free else set()
    )
    assert set(waits) < set(gil) < set(locks)


@pytest.mark.parametrize(
    "name", [build(n) for n in ("pyenv-3.9", "conda-3.13t", "conda-3.14t", "conda-3.15")]
)
def test_a_stripped_build_gets_the_same_plan(name, tmp_path):
    interpreter = interpreter_of(python_for(name))
    subprocess.run(["strip", "-o", tmp_path / "python", interpreter.module.binary.path], check=True)
    stripped = Binary.open(tmp_path / "python")
    assert stripped.symtab is None
    twin = replace(interpreter, module=replace(interpreter.module, binary=stripped))
    assert plan.python_probes(twin, Level.LOCKS) == plan.python_probes(interpreter, Level.LOCKS)


TYPE = """
struct method { const char *name; void *function; int flags; const char *doc; };
struct slot { int id; void *pointer; };
struct spec { const char *name; int size, item_size, flags; struct slot *slots; };
static int take(void) { return 1; }
static int dealloc(void) { return 2; }
static struct method methods[] = {{"acquire", take, 130}, {0}};
static struct slot slots[] = {{64, methods}, {52, dealloc}, {0}};
struct spec spec = {"some.type", 0, 0, 0, slots};
const char *decoy[40] = {"some.type"};
int main(void) { return 0; }
"""


@pytest.mark.parametrize("linking", ["-pie", "-no-pie", "-Wl,-z,pack-relative-relocs"])
def test_a_types_functions_are_found_however_it_is_relocated(linking, tmp_path):
    if "pack" in linking and platform.machine() != "x86_64":
        pytest.skip("the GNU linker packs relocations for arm64 only from 2.43")
    (tmp_path / "type.c").write_text(TYPE)
    binary = Binary.open(compile_program(tmp_path / "type", tmp_path / "type.c", linking))
    tables = BuiltinTypes(Disassembly(binary))
    method = binary.address_of("take"), 130, binary.address_of("methods") + 8
    expected = binary.address_of("dealloc"), {"acquire": method}
    assert tables.find_type("some.type") == expected
    with pytest.raises(UnsupportedError, match=re.escape("0 definitions of the type other.type")):
        tables.find_type("other.type")


def test_a_library_that_imports_the_cxx_runtime_gets_no_probes(tmp_path):
    program = compile_program(tmp_path / "guard", PROGRAMS / "every_cxx_guard.cc", compiler=["c++"])
    assert plan.cxx_probes(Binary.open(program), Level.LOCKS, True) == []


def test_the_cxx_runtime_is_found_before_it_is_loaded():
    script = "print(); input(); import ctypes; ctypes.CDLL('libstdc++.so.6'); print(); input()"
    with started(python_for("debian"), "-uSc", script) as child:
        (runtime,) = plan.likely_cxx_runtimes(child.space, find_interpreter(child.space))
        assert runtime not in [module.binary for module in child.space.modules]
        child.process.stdin.write(b"\n")
        child.process.stdout.readline()
        child.space.refresh()
        assert runtime in [module.binary for module in child.space.modules]
    assert plan.cxx_probes(runtime, Level.GIL, False) == []
    assert ops(plan.cxx_probes(runtime, Level.WAITS, True)) == {Op.THROW}
    assert ops(plan.cxx_probes(runtime, Level.LOCKS, False)) == {
        Op.GUARD_ACQUIRE,
        Op.GUARD_RELEASE,
        Op.RESULT,
    }


def test_a_library_that_only_intercepts_throws_gets_no_probes(tmp_path):
    source = tmp_path / "interceptor.c"
    source.write_text("void (*real)(void); void __cxa_throw(void) { real(); }")
    library = compile_program(tmp_path / "interceptor.so", "-shared", "-fPIC", source)
    assert plan.cxx_probes(Binary.open(library), Level.LOCKS, True) == []
