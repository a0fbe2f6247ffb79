"""The preloaded library sees the locks of code that is bound to glibc itself, or says that it doesn't."""

import subprocess

import pytest

from tests.live.harness import PROGRAMS, library, record, script
from tests.live.test_preload import OTHER_WRAPPER, PRELOAD
from tests.pythons import python_for

full = pytest.mark.full
DRIVER = PROGRAMS / "bound_elsewhere.py"
INVERTED = {"mutex_a", "c11_a", "guard_that_drops"}


@pytest.fixture(scope="module")
def folder_of_libraries(tmp_path_factory):
    """Has locks.so, front.so that only depends on it, and loader.so that finds it by its own RUNPATH."""
    folder = tmp_path_factory.mktemp("bindings")
    library(folder, (PROGRAMS / "bound_elsewhere.cc").read_text(), "-Wl,-z,lazy", name="locks.cc")
    nearby = "-Wl,-rpath,$ORIGIN", "-Wl,--no-as-needed", f"-L{folder}"
    library(folder, "", *nearby, "-l:locks.so", name="front.c")
    loader = '#include <dlfcn.h>\nvoid *load(int flags) { return dlopen("locks.so", flags); }'
    library(folder, loader, *nearby, name="loader.c")
    return folder


def run_driver(tmp_path, libraries, way, what, before=()):
    command = *before, python_for("debian"), DRIVER, libraries, way, what
    return record(tmp_path, *command, flags=(*PRELOAD, "--fail-on", "error"))


def inverted(recorded):
    found = [each for each in recorded.findings("error") if each["kind"] == "lock-order-inversion"]
    assert found == recorded.findings("error"), recorded.stderr
    return {name for name in INVERTED if any(name in lock for each in found for lock in each["locks"])}


@pytest.mark.parametrize(
    "way",
    ["deep", *(pytest.param(way, marks=full) for way in ("plain", "lazy", "late", "dependency", "native"))],
)
def test_inversions_are_found_however_a_library_is_bound(tmp_path, folder_of_libraries, way):
    recorded = run_driver(tmp_path, folder_of_libraries, way, "invert")
    assert (inverted(recorded), recorded.status) == (INVERTED, 1), recorded.stderr


@pytest.mark.parametrize("way", ["late", pytest.param("deep", marks=full)])
def test_a_correct_library_that_is_bound_deeply_passes(tmp_path, folder_of_libraries, way):
    recorded = run_driver(tmp_path, folder_of_libraries, way, "wait")
    assert (recorded.findings(), recorded.status) == ([], 0), recorded.stderr


@full
def test_calls_through_the_handle_of_libc_are_seen(tmp_path):
    source = """
        import ctypes, threading
        libc, locks = ctypes.CDLL("libc.so.6"), [ctypes.create_string_buffer(64) for _ in range(2)]
        def both(first, second):
            libc.pthread_mutex_lock(first), libc.pthread_mutex_lock(second)
            libc.pthread_mutex_unlock(second), libc.pthread_mutex_unlock(first)
        [libc.pthread_mutex_init(lock, None) for lock in locks]
        for order in locks, locks[::-1]:
            thread = threading.Thread(target=both, args=order)
            thread.start(), thread.join()
    """
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, source), flags=PRELOAD)
    assert any("GIL" not in each["locks"] for each in recorded.findings("error")), recorded.stderr


@full
@pytest.mark.parametrize("order", ["{}:$LD_PRELOAD", "$LD_PRELOAD:{}"])
def test_a_deeply_bound_library_still_passes_other_wrappers_by(tmp_path, order):
    other = library(tmp_path, OTHER_WRAPPER, name="other.c")
    source = """
        #include <semaphore.h>
        extern long waits;
        long posts_seen(void) {
            sem_t semaphore;
            long before = waits;
            sem_init(&semaphore, 0, 0), sem_post(&semaphore);
            return waits - before;
        }
    """
    built = library(tmp_path, source, name="poster.c")
    program = f"import ctypes, os; print(ctypes.PyDLL('{built}', os.RTLD_DEEPBIND).posts_seen())"
    command = "sh", "-c", f'LD_PRELOAD={order.format(other)} exec "$@"', "sh", python_for("debian"), "-c"
    assert subprocess.check_output([*command, program], text=True) == "0\n"
    assert record(tmp_path, *command, program, flags=PRELOAD).stdout == "0\n"


def behind_another_wrapper(folder):
    other = library(folder, OTHER_WRAPPER, name="other.c")
    return "sh", "-c", f'LD_PRELOAD=$LD_PRELOAD:{other} exec "$@"', "sh"


@full
@pytest.mark.parametrize("way", ["namespace", "late"])
def test_calls_that_cannot_be_seen_fail_the_gate_and_make_no_false_finding(
    tmp_path, folder_of_libraries, way
):
    before = behind_another_wrapper(tmp_path) if way == "late" else ()
    recorded = run_driver(tmp_path, folder_of_libraries, way, "wait", before)
    assert (recorded.stdout, recorded.findings()) == ("finished\n", []), recorded.stderr
    [problem] = [process["problem"] for process in recorded.json["processes"] if process["problem"]]
    assert ("RTLD_DEEPBIND" if before else "dlmopen") in problem
    assert (recorded.status, "except as below" in " ".join(recorded.stderr.split())) == (1, True)


@full
def test_a_short_child_that_loads_into_a_namespace_fails_the_gate(tmp_path):
    source = """
        import ctypes, os
        if not os.fork():
            ctypes.CDLL(None).dlmopen(ctypes.c_long(-1), b"libm.so.6", os.RTLD_NOW)
            os._exit(0)
        os.wait()
    """
    flags = *PRELOAD, "--fail-on", "error"
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, source), flags=flags)
    assert (recorded.status, "dlmopen" in recorded.stderr) == (1, True), recorded.stderr
