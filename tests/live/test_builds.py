"""Every supported interpreter is read exactly, however it is linked, and any other is refused by name."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.live import builds
from tests.live.builds import TOUR, config
from tests.live.harness import PROGRAMS, read_until, record, run, running, script
from tests.live.test_gil import SELF_TIMED, WITH_GIL
from tests.probes.test_probe_hits import old_glibc
from tests.pythons import BUILDS, build, python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]
matrix = pytest.mark.matrix


@pytest.mark.core
@pytest.mark.parametrize("name", BUILDS)
def test_counts_frames_and_thread_names_are_exact(tmp_path, name):
    recorded = record(tmp_path, python_for(name), TOUR)
    assert recorded.status == 0, recorded.stderr
    (process,) = recorded.json["processes"][-1:]
    assert process["python"] == json.loads(recorded.stdout)["version"]
    assert process["free_threaded"] == name.endswith("t")
    assert "estimated from" not in recorded.stderr
    builds.check_frames(recorded)
    builds.check_depth(recorded)
    builds.check_counts(recorded, gil=not name.endswith("t"))
    builds.check_thread_names(recorded)


@pytest.mark.core
@pytest.mark.parametrize("name", WITH_GIL)
@pytest.mark.alone
@pytest.mark.ebpf_only
def test_attaching_at_level_waits_sees_a_gil_wait_with_its_holder(tmp_path, name):
    with running(python_for(name), "-c", builds.ON_CUE, script(tmp_path, SELF_TIMED)) as process:
        read_until(process.stdout, "\n")
        recorded = builds.on_cue(tmp_path, process, "--level", "waits")
    timed = json.loads(recorded.stdout)["gil_wait"]
    assert recorded.thread("want_gil")["gil_wait_ns"] == pytest.approx(timed, rel=0.1)
    rows = [row for row in recorded.json["blame"] if (row["lock"], row["waiter"]) == ("GIL", "want_gil")]
    worst = max(rows, key=lambda row: row["wait_ns"])
    assert (worst["holder"], "hold" in builds.names(worst["holder_stack"])) == ("hold", True)


def embedder(folder, python, linking, *more, libraries=None):
    variables = config(python)
    shared = Path(libraries or variables["LIBDIR"], f"libpython{variables['LDVERSION']}.so")
    static = Path(variables["LIBPL"], variables["LIBRARY"])
    flags = {
        "shared": [shared, f"-Wl,-rpath,{shared.parent}"],
        "static": ["-no-pie", "-rdynamic", static, "-lm", "-lutil"],
        "late": [f'-DLATE="{shared}"'],
    }[linking]
    program = folder / "embedder"
    subprocess.run(
        ["cc", PROGRAMS / "embedder.c", "-o", program, *flags, *more, "-ldl", "-pthread"], check=True
    )
    return "env", f"PYTHONHOME={variables['prefix']}", program


@pytest.mark.parametrize(
    ("name", "linking"),
    [
        pytest.param("pyenv-3.11", "late", marks=pytest.mark.ebpf_only),
        *(pytest.param(name, "shared", marks=matrix) for name in ("pyenv-3.8", "pyenv-3.13", "conda-3.14")),
        *(pytest.param(name, "static", marks=matrix) for name in ("pyenv-3.9", "pyenv-3.12")),
    ],
)
def test_a_program_that_embeds_python_is_read_as_exactly(tmp_path, name, linking):
    patient = "import probed; probed.until_probed(); import tour"
    arguments = ("-Bc", patient) if linking == "late" else (TOUR,)
    with builds.announcing_probes(tmp_path) as environment:
        recorded = record(
            tmp_path, *embedder(tmp_path, python_for(name), linking), *arguments, env=environment
        )
    builds.check_tour(recorded)
    assert bool(recorded.json["gaps"]) == (linking == "late")


@matrix
@pytest.mark.parametrize("level", ["waits", "locks"])
def test_a_shared_libpython_whose_thread_state_is_a_thread_local_is_read_as_exactly(tmp_path, level):
    python = python_for("debian-sid-3.15")
    [loader] = Path(config(python)["prefix"]).glob("lib/*-linux-gnu/ld-linux*")
    flags = f"-Wl,--dynamic-linker,{loader},--disable-new-dtags,--allow-shlib-undefined"
    command = embedder(tmp_path, python, "shared", flags, libraries=loader.parent)
    if level == "locks":
        builds.check_tour(record(tmp_path, *command, TOUR))
        return
    recorded = record(tmp_path, *command, script(tmp_path, SELF_TIMED), flags=("--level", level))
    rows = [row for row in recorded.json["blame"] if (row["lock"], row["waiter"]) == ("GIL", "want_gil")]
    worst = max(rows, key=lambda row: row["wait_ns"])
    assert (worst["holder"], "hold" in builds.names(worst["holder_stack"])) == ("hold", True)


@matrix
@pytest.mark.parametrize("version", ["2.17", "2.28"])  # 2.28's functions open with endbr64
def test_a_glibc_with_its_locks_in_libpthread_is_read_as_exactly(tmp_path, version):
    flags = *old_glibc(version), "-Wl,--disable-new-dtags"  # so that libpython gets that glibc too
    recorded = record(tmp_path, *embedder(tmp_path, python_for("conda-3.12"), "shared", *flags), TOUR)
    builds.check_tour(recorded)
    frames = builds.site_of(recorded, "deep").frames
    assert any(frame.library.startswith("libpthread") for frame in frames if not frame.python)


OWN_GILS = """
    import os, sys, threading
    try:
        import _interpreters as interpreters
    except ImportError:
        import _xxsubinterpreters as interpreters

    kept = []

    def work(calls):
        interpreter = interpreters.create()
        interpreters.run_string(interpreter, f"import os\\nfor _ in range({calls}): os.stat('/')")
        kept.append(interpreter)

    for calls in (5003, 10007):
        thread = threading.Thread(target=work, args=(calls,), name=str(calls))
        thread.start()
        thread.join()
"""


@pytest.mark.parametrize("level", ["gil", "locks"])
@pytest.mark.parametrize("name", [build("pyenv-3.12"), build("conda-3.13"), build("conda-3.15")])
def test_each_interpreters_gil_is_a_lock_of_its_own(tmp_path, name, level):
    recorded = record(tmp_path, python_for(name), script(tmp_path, OWN_GILS), flags=("--level", level))
    assert (recorded.status, recorded.findings("error")) == (0, []), recorded.stderr
    gils = [lock for lock in recorded.json["locks"] if lock["kind"] == "gil"]
    main, first, second = sorted(lock["acquisitions"] for lock in gils)
    assert main < 5003 < first
    assert second - first == 10007 - 5003
    assert len({lock["name"] for lock in gils}) == 3


@matrix
@pytest.mark.ebpf_only
def test_python_3_7_is_refused_by_name_when_launched_and_when_attached_to(tmp_path):
    python = python_for("pyenv-3.7")
    launched = record(tmp_path, "sh", "-c", f"{python} -c pass; true")
    with running(python, "-uc", "print(); input()") as process:
        process.stdout.readline()
        running_already = run("record", "-o", tmp_path / "never", "-p", process.pid)
    for status, text in (
        (launched.status, launched.stderr),
        (running_already.returncode, running_already.stderr),
    ):
        assert status == 2
        assert "CPython 3.7." in text


@matrix
@pytest.mark.ebpf_only
def test_a_python_on_musl_is_refused_by_name(tmp_path):
    """The program has an interpreter's symbols, and is really linked against musl and run by its loader."""
    if not shutil.which("musl-gcc"):
        pytest.skip("needs musl-gcc: apt-get install musl-tools")
    source = """
        #include <unistd.h>
        void Py_GetVersion(void) {}
        char _PyRuntime[1024], _Py_TrueStruct;
        const long Py_Version = 0x030b07f0;
        int main(void) { char c; write(1, "\\n", 1); return read(0, &c, 1) < 0; }
    """
    program = tmp_path / "python"
    subprocess.run(["musl-gcc", "-rdynamic", script(tmp_path, source, "python.c"), "-o", program], check=True)
    with running(program) as process:
        process.stdout.readline()
        done = run("record", "-o", tmp_path / "never", "-p", process.pid)
    assert (done.returncode, "runs on musl" in done.stderr) == (2, True), done.stderr
    launched = record(tmp_path, program)
    assert (launched.status, "runs on musl" in launched.stderr) == (2, True), launched.stderr


GREENLETS = """
    from gevent import monkey
    real_lock = __import__("_thread").allocate_lock
    monkey.patch_all()
    import gevent, hashlib

    inside = real_lock()

    def task(number, depth=20):
        if depth:
            return sum(map(task, [number], [depth - 1]))
        for _ in range(20):
            with inside:
                pass
            gevent.sleep(0)
        return gevent.get_hub().threadpool.apply(lambda: hashlib.sha256(bytes(number * 4096)).digest()[0])

    print(sum(each.get() for each in [gevent.spawn(task, n) for n in range(53)]))

    # A worker that wakes during finalization is ended under greenlet's C++ frames, which is a finding.
    gevent.get_hub().threadpool.kill()
    while __import__("_thread")._count():
        gevent.sleep(0.01)
"""


def test_a_gevent_program_is_unharmed_and_its_stacks_end_at_the_greenlet(tmp_path):
    pytest.importorskip("gevent")
    command = sys.executable, script(tmp_path, GREENLETS)
    recorded = record(tmp_path, *command)
    assert (recorded.status, recorded.stdout) == (0, subprocess.check_output(command, text=True))
    assert recorded.findings("error") == []
    assert builds.lock_named(recorded, "inside")["acquisitions"] == 53 * 20
    frames = builds.site_of(recorded, "inside").frames
    assert [frame.function for frame in frames if frame.python] == ["task"] * 21
