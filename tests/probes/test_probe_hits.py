"""Real uprobes on the planned sites fire once a call, with the right arguments and results."""

import errno
import platform
import shutil
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from gilscope.tracefile.levels import Level
from gilscope.tracer.cpython.interpreter import find_interpreter
from gilscope.tracer.cpython.layout import ABSENT
from gilscope.tracer.sources.ebpf.sites import plan
from gilscope.tracer.sources.ops import Op

from tests.probes.hits import PROGRAMS, compile_program, started
from tests.pythons import BUILDS, ENVS, build, python_for

pytestmark = pytest.mark.live


def old_glibc(version):
    """Options that link a program against conda-forge's copy of that glibc."""
    if platform.machine() != "x86_64" or not shutil.which("micromamba"):
        pytest.skip("an old glibc comes from conda-forge, for x86-64: put micromamba on PATH")
    folder = ENVS / f"glibc-{version}"
    root = folder / "x86_64-conda-linux-gnu" / "sysroot"
    if not root.exists():
        package = f"sysroot_linux-64={version}"
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", package], check=True
        )
    loader = f"-Wl,-rpath,{root}/lib64,--dynamic-linker,{root}/lib64/ld-linux-x86-64.so.2"
    return [f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", loader, "-no-pie"]


@pytest.mark.parametrize(
    "glibc",
    [
        pytest.param(None, id="system", marks=pytest.mark.core),
        pytest.param("2.17", marks=pytest.mark.matrix),
        pytest.param("2.28", marks=pytest.mark.matrix),  # its functions open with endbr64
    ],
)
def test_each_call_of_a_libc_lock_is_seen_once_with_its_result(glibc, tmp_path):
    options = old_glibc(glibc) if glibc else []
    program = compile_program(tmp_path / "locks", PROGRAMS / "every_libc_lock.c", "-pthread", *options)
    with started(program) as child:
        binaries = [
            m.binary for m in child.space.modules if m.binary.soname in ("libc.so.6", "libpthread.so.0")
        ]
        calls = child.run({binary: plan.libc_probes(binary, None, Level.LOCKS) for binary in binaries})

    once = [call for call in calls if call.probe.op is Op.ONCE]
    assert [call.first - child.objects["once"] for call in once] == list(range(0, 13 * 4, 4))
    assert all(call.result is not None for call in once)
    assert [call.second for call in calls if call.probe.op is Op.COND_WAIT] == [child.objects["waited"]] * 23
    for call in calls:
        if call.probe.op is Op.SEM_TRIED:
            call.probe = replace(call.probe, op=Op.SEM_TRY)
    assert child.tally(call for call in calls if call.probe.op is not Op.ONCE) == {
        (Op.MUTEX_LOCK, "plain", None): 101,
        (Op.MUTEX_UNLOCK, "plain", None): 101,
        (Op.MUTEX_LOCK, "inheriting", None): 7,
        (Op.MUTEX_TRY, "inheriting", 0): 5,
        (Op.MUTEX_UNLOCK, "inheriting", None): 7 + 5,
        (Op.MUTEX_TRY, "tried", 0): 11 + 13,
        (Op.MUTEX_UNLOCK, "tried", None): 11 + 13,
        (Op.MUTEX_TRY, "busy", errno.EBUSY): 17,
        (Op.MUTEX_TRY, "busy", errno.ETIMEDOUT): 3,
        (Op.INIT, "reborn", None): 19,
        (Op.DESTROY, "reborn", None): 19,
        (Op.COND_WAIT, "cond", None): 23,
        (Op.RW_READ, "shared", None): 29,
        (Op.RW_WRITE, "shared", None): 31,
        (Op.RW_UNLOCK, "shared", None): 29 + 31,
        (Op.RW_TRY_READ, "rw_tried", 0): 2 * 37,
        (Op.RW_TRY_WRITE, "rw_tried", errno.EBUSY): 37,
        (Op.RW_TRY_WRITE, "rw_tried", 0): 37,
        (Op.RW_UNLOCK, "rw_tried", None): 3 * 37,
        (Op.SEM_POST, "posted", None): 41 + 43,
        (Op.SEM_WAIT, "posted", 0): 41,
        (Op.SEM_TRY, "posted", 0): 43,
        (Op.SEM_TRY, "empty", -1): 2 * 47,
    }


@pytest.mark.parametrize("options", [[], ["-static-libstdc++"]], ids=["shared", "static"])
def test_guards_and_throws_are_seen_once_and_exceptions_still_work(options, tmp_path):
    source = PROGRAMS / "every_cxx_guard.cc"
    with started(compile_program(tmp_path / "guard", source, *options, compiler=["c++"])) as child:
        calls = child.run(
            {m.binary: plan.cxx_probes(m.binary, Level.LOCKS, True) for m in child.space.modules}
        )
    seen = Counter((call.probe.op, call.result and call.result & 0xFFFFFFFF) for call in calls)
    assert seen == {(Op.GUARD_ACQUIRE, 1): 7, (Op.GUARD_RELEASE, None): 7, (Op.THROW, None): 6}
    assert len({call.first for call in calls if call.probe.op is not Op.THROW}) == 1


@pytest.mark.parametrize("name", BUILDS)
def test_each_call_of_a_python_lock_is_seen_once_with_its_result(name):
    with started(python_for(name), PROGRAMS / "every_python_lock.py") as child:
        interpreter = find_interpreter(child.space)
        calls = child.run({interpreter.module.binary: plan.python_probes(interpreter, Level.LOCKS)})
    layout = interpreter.layout
    seen = child.tally(call for call in calls if call.probe.op not in (Op.ENSURE, Op.ENSURE_RELEASE))

    expected = Counter()
    if layout.lock_mutex == ABSENT:
        expected[Op.LOCK_ACQUIRE, "lock", None] = 101 + 7 + 5
        expected[Op.LOCK_ACQUIRE, "busy", None] = 11
    else:
        expected[Op.LOCK_ACQUIRE, "lock", "true"] = expected[Op.LOCK_RELEASE, "lock", None] = 101 + 7 + 5
        expected[Op.LOCK_ACQUIRE, "busy", "false"] = 11
        expected[Op.LOCK_DEALLOC, "lock", None] = 1
    if layout.rlock_mutex == ABSENT:
        expected[Op.RLOCK_ACQUIRE, "rlock", None] = 3 * 13
    else:
        expected[Op.RLOCK_ACQUIRE, "rlock", "true"] = expected[Op.RLOCK_RELEASE, "rlock", None] = 2 * 13
        expected[Op.RLOCK_ACQUIRE, "rlock", "none"] = expected[Op.RLOCK_RELEASE_ALL, "rlock", None] = 13
        expected[Op.LOCK_DEALLOC, "rlock", None] = 1  # both types keep their mutex at one offset
    if interpreter.version >= (3, 15):
        expected[Op.PYTHREAD_ACQUIRE, "raw", 1] = expected[Op.PYTHREAD_ACQUIRE, "raw", 0] = 17
        expected[Op.PYTHREAD_RELEASE, "raw", None] = 17
        expected[Op.DESTROY, "raw", None] = 1
    assert seen == expected

    ops = Counter(call.probe.op for call in calls)
    assert ops[Op.ENSURE] == ops[Op.ENSURE_RELEASE] == 19
    # A collection stops the world once to find garbage, and once more after its finalizers.
    assert ops[Op.STOP_WORLD] == ops[Op.START_WORLD] == (2 * 3 if interpreter.free_threaded else 0)
    assert len({call.first for call in calls if call.probe.op in (Op.STOP_WORLD, Op.START_WORLD)}) <= 1


@pytest.mark.parametrize("name", [build("conda-3.13t"), build("conda-3.14t")])
def test_the_warning_that_turns_the_gil_on_passes_its_probe(name, tmp_path):
    source = tmp_path / "needs_gil.c"
    source.write_text(
        "#include <Python.h>\n"
        'static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "needs_gil"};\n'
        "PyObject *PyInit_needs_gil(void) { return PyModuleDef_Init(&definition); }\n"
    )
    python = python_for(name)
    (headers,) = Path(python).parent.parent.glob("include/python3.*t")
    compile_program(tmp_path / "needs_gil.so", "-shared", "-fPIC", f"-I{headers}", source)
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r});"
        "print(f'category={id(RuntimeWarning):#x}'); input(); import needs_gil; print('done'); input()"
    )
    with started(python, "-uWignore", "-c", script) as child:
        interpreter = find_interpreter(child.space)
        calls = child.run({interpreter.module.binary: plan.python_probes(interpreter, Level.WAITS)})
    assert child.tally(calls) == {(Op.WARN_FORMAT, "category", None): 1}


def test_the_gil_signals_twice_for_each_release():
    # PyDLL keeps the GIL, so only os.stat lets go of it.
    script = (
        "import ctypes, os; c = ctypes.PyDLL(None); c.write(1, b'\\n', 1); c.getchar();"
        "[os.stat('.') for _ in range(1009)]; c.write(1, b'done\\n', 5); c.getchar()"
    )
    with started(python_for("debian"), "-Sc", script) as child:
        interpreter = find_interpreter(child.space)
        binaries = [module.binary for module in interpreter.libc.modules]
        calls = child.run({binary: plan.libc_probes(binary, interpreter, Level.GIL) for binary in binaries})
    assert list(Counter(call.first for call in calls).values()) == [1009, 1009]
