"""Every process of a job is followed, however it was started, and has its own GIL and locks."""

import http.client
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from gilscope.tracefile.levels import Level
from gilscope.tracefile.reader import open_trace
from gilscope.tracer.process import procfs
from gilscope.tracer.sources.ebpf.syscalls import has_uprobe_multi

from tests.live.builds import TOUR, announcing_probes, check_tour
from tests.live.harness import (
    GILSCOPE,
    PROGRAMS,
    TIMEOUT_S,
    Recorded,
    attached,
    library,
    read_until,
    record,
    running,
    script,
    tell,
    wait_until,
)
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]

WAYS = ["fork", "spawn", "forkserver", "subprocess", "exec", "thread-exec", "parent"]


@pytest.fixture
def environment(tmp_path):
    with announcing_probes(tmp_path) as environment:
        yield environment


def locks_of(recorded, pid):
    """Of the last program that ran under this pid."""
    process = [each for each in recorded.json["processes"] if each["pid"] == int(pid)][-1]
    return process, [lock for lock in recorded.json["locks"] if lock["process"] == process["id"]]


def check_worker(recorded, pid, count):
    process, locks = locks_of(recorded, pid)
    assert process["python"]
    assert [lock["acquisitions"] for lock in locks if lock["name"].endswith(".counted")] == [int(count)]
    assert [lock["acquisitions"] > 0 for lock in locks if lock["kind"] == "gil"] == [True]
    return process


@pytest.fixture(scope="module")
def family(tmp_path_factory, source):
    folder = tmp_path_factory.mktemp("family")
    inner = script(folder, f'exec "{python_for("debian")}" "{PROGRAMS / "family.py"}"', "inner.sh")
    with announcing_probes(folder) as environment:
        recorded = record(folder, "sh", script(folder, f'(sh "{inner}") | cat', "outer.sh"), env=environment)
    assert (recorded.status, recorded.findings(), recorded.json["lost_events"]) == (0, [], 0), recorded.stderr
    return recorded


@pytest.mark.parametrize("way", WAYS)
def test_each_kind_of_child_is_counted_exactly_under_nested_shell_scripts(family, way, source):
    ((pid, count),) = re.findall(rf"^{way} (\d+) (\d+)$", family.stdout, re.M)
    process = check_worker(family, pid, count)
    assert process["exit"] == 0
    # Only what a launcher starts is held until it is probed. The others' delay is on record.
    is_late = way != "parent" and source == "ebpf"
    assert any(gap["process"] == process["id"] for gap in family.json["gaps"]) == is_late


def test_an_interpreter_behind_pyenvs_shim_is_watched_from_its_start(tmp_path):
    version = Path(python_for("pyenv-3.11")).parents[1]
    shim = version.parents[1] / "shims" / "python"
    if not shim.exists():
        pytest.skip("pyenv has made no shims: pyenv rehash")
    recorded = record(tmp_path, shim, TOUR, env={**os.environ, "PYENV_VERSION": version.name})
    check_tour(recorded)
    assert [each["python"] for each in recorded.json["processes"] if each["python"]] == [version.name]


HEADLESS = """
    import ctypes, os, sys, threading
    from probed import until_probed

    counted = threading.Lock()

    def survive():
        input()
        if sys.argv[1] == "False":
            until_probed()
        for _ in range(131):
            with counted:
                pass
        threading.Event().wait(0.1)
        os._exit(0)

    threading.Thread(target=survive, name="survivor").start()
    print(flush=True)
    os.read(int(sys.argv[2]), 1)
    ctypes.CDLL(None).pthread_exit(None)
"""


@pytest.mark.core
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.ebpf_only
def test_a_process_that_outlives_its_main_thread_is_counted_or_says_why_not(tmp_path, environment, when):
    multi, (readable, writable) = has_uprobe_multi(), os.pipe()
    command = python_for("debian"), script(tmp_path, HEADLESS), multi, readable
    with running(*command, env=environment, pass_fds=[readable]) as process:

        def end_main_thread():
            os.close(writable)
            wait_until(lambda: procfs.outlives_main_thread(process.pid))

        os.close(readable)
        process.stdout.readline()
        if when == "before":
            end_main_thread()
        with attached(tmp_path, process.pid, "--max-overhead", 0) as recorded:
            if when == "after":
                end_main_thread()
            gone = time.monotonic_ns()
            tell(process)
            assert process.wait(TIMEOUT_S) == 0
            recorded.process.wait(TIMEOUT_S)
    assert recorded.thread("survivor")["idle_ns"] > 0.09e9
    if multi:
        assert "main thread has exited" in recorded.stderr
        windows = [each for each in open_trace(recorded.path).coverage.values() if each.level > Level.WAITS]
        assert all(each.end < gone or each.end == each.start for each in windows)
    else:
        check_worker(recorded, process.pid, 131)


ATTACHED = """
    import ctypes, os, sys, threading
    from probed import until_probed

    counted = threading.Lock()

    def work(count):
        until_probed()
        for _ in range(count):
            with counted:
                pass
        print(os.getpid(), count, flush=True)

    readable, writable = os.pipe()
    if not os.fork():
        os.read(readable, 1)
        work(101)
        os._exit(0)
    print(flush=True)
    input()
    os.write(writable, b"!")
    os.wait()
    if not os.fork():
        work(103)
        os._exit(0)
    os.wait()
    work(107)
    for path in sys.argv[1:]:
        ctypes.CDLL(path).enter()
    print("done", flush=True)
    input()
"""
CXX = """#include <mutex>
    namespace shop { std::mutex NAME_mutex;
    template <class T> __attribute__((noinline)) void count(T times) {
        while (times--) { pthread_mutex_lock(NAME_mutex.native_handle()); NAME_mutex.unlock(); } } }
    extern "C" void enter() { shop::count(53); }
"""
RUST = """static mut RUST_MUTEX: [u64; 6] = [0; 6];
    extern "C" { fn pthread_mutex_lock(m: *mut u64) -> i32; fn pthread_mutex_unlock(m: *mut u64) -> i32; }
    #[inline(never)] unsafe fn count(mutex: *mut u64) {
        pthread_mutex_lock(mutex);
        pthread_mutex_unlock(mutex); }
    #[no_mangle] pub unsafe extern "C" fn enter() { count(std::ptr::addr_of_mut!(RUST_MUTEX).cast()); }
"""


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """A recording that began after one child was made, and before another, and before four libraries."""
    folder = tmp_path_factory.mktemp("joined")
    built = {
        name: library(folder, CXX.replace("NAME", name), "-g", name=f"{name}.cc")
        for name in ("whole", "split", "stripped")
    }
    subprocess.run(["objcopy", "--only-keep-debug", built["split"], folder / "split.debug"], check=True)
    subprocess.run(["objcopy", "-S", "--add-gnu-debuglink=split.debug", "split.so"], cwd=folder, check=True)
    subprocess.run(["strip", built["stripped"], "-o", folder / "bare.so"], check=True)
    built["stripped"] = folder / "bare.so"
    if shutil.which("rustc"):
        built["rust"] = folder / "till.so"
        source = script(folder, RUST, "till.rs")
        subprocess.run(["rustc", "-g", "--crate-type=cdylib", source, "-o", built["rust"]], check=True)
    command = python_for("debian"), script(folder, ATTACHED), *built.values()
    with announcing_probes(folder) as environment, running(*command, env=environment) as process:
        read_until(process.stdout, "\n")
        with attached(folder, process.pid, "--max-overhead", 0) as recorded:
            tell(process)
            recorded.stdout = read_until(process.stdout, "done")
    assert (recorded.status, recorded.findings()) == (0, []), recorded.stderr
    return recorded


def frame_in(recorded, name):
    """The innermost frame in that library, of the stack where it took its mutex."""
    frames = (frame for site in open_trace(recorded.path).sites.values() for frame in site.frames[:2])
    (frame,) = {frame for frame in frames if frame.library == name}
    return frame


@pytest.mark.ebpf_only
def test_an_attached_processs_earlier_and_later_children_are_counted_exactly(joined):
    workers = re.findall(r"^(\d+) (\d+)$", joined.stdout, re.M)
    assert [count for _, count in workers] == ["101", "103", "107"]
    earlier, later, parent = (check_worker(joined, *worker) for worker in workers)
    assert earlier["parent"] == later["parent"] == parent["id"]


@pytest.mark.parametrize("name", ["whole", "split"])
@pytest.mark.ebpf_only
def test_a_library_loaded_after_attaching_has_cxx_names_and_lines(joined, name):
    frame = frame_in(joined, f"{name}.so")
    assert (frame.function, Path(frame.file).name, frame.line) == (
        "void shop::count<int>(int)",
        f"{name}.cc",
        4,
    )
    (lock,) = (lock for lock in joined.json["locks"] if lock["name"] == f"shop::{name}_mutex")
    assert lock["acquisitions"] == 53


@pytest.mark.ebpf_only
def test_a_stripped_frame_has_an_offset_that_addr2line_takes(joined):
    frame = frame_in(joined, "bare.so")
    assert (frame.file, frame.line, bool(frame.build_id)) == (None, None, True)
    lookup = ["addr2line", "-e", joined.path.with_name("stripped.so"), hex(frame.offset)]
    assert "stripped.cc:4" in subprocess.check_output(lookup, text=True)


@pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc")
@pytest.mark.ebpf_only
def test_a_rust_frame_has_its_name_and_line(joined):
    frame = frame_in(joined, "till.so")
    assert (frame.function, Path(frame.file).name, frame.line) == ("till::count", "till.rs", 4)


WEB = """
    import os, threading
    from probed import until_probed

    counted = threading.Lock()
    until_probed()
    os.write(1, b"worker %d\\n" % os.getpid())

    def application(environ, start_response):
        with counted:
            start_response("200 OK", [])
        return [b"%d" % os.getpid()]
"""


@pytest.mark.alone  # on a busy machine, the end leaves no time to name the workers' stacks
def test_each_request_to_gunicorns_threaded_workers_is_seen(tmp_path, environment):
    pytest.importorskip("gunicorn")
    script(tmp_path, WEB, "web.py")
    recorded = Recorded(tmp_path / "web.gilscope")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = sys.executable, "-m", "gunicorn", "-w2", "--threads=3", f"-bfd://{listener.fileno()}", "web"
        options = {"cwd": tmp_path, "pass_fds": [listener.fileno()], "stderr": subprocess.PIPE}
        options["env"] = {**environment, "HOME": str(tmp_path)}
        with running(GILSCOPE, "record", "-o", recorded.path, "--", *server, **options) as recorder:
            started = ""
            while started.count("\n") < 2:
                started += read_until(recorder.stdout, "\n")
            with ThreadPoolExecutor(4) as clients:
                served = Counter(clients.map(request, [listener.getsockname()] * 101))
            recorder.send_signal(signal.SIGINT)
            recorded.stderr = recorder.communicate(timeout=TIMEOUT_S)[1]
    assert recorded.findings("error") == [], recorded.stderr
    assert set(served) <= set(re.findall(r"\d+", started))
    for pid, count in served.items():
        check_worker(recorded, pid, count)
    assert any(thread["name"].startswith("ThreadPoolExecutor") for thread in recorded.json["threads"])


def request(address):
    with closing(http.client.HTTPConnection(*address, timeout=TIMEOUT_S)) as connection:
        connection.request("GET", "/")
        return connection.getresponse().read().decode()


TRAINING = """
    import os, threading, torch, torch.distributed as dist
    from probed import until_probed

    counted = threading.Lock()

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 2 * 53

        def __getitem__(self, index):
            with counted:
                return index, os.getpid()

    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store",
                            rank=int(os.environ["RANK"]), world_size=2)
    batches = torch.utils.data.DataLoader(Numbers(), num_workers=2, worker_init_fn=lambda _: until_probed())
    workers = {int(pid) for _, pid in batches}
    dist.barrier()
    for pid in workers:
        os.write(1, b"%d %d %d\\n" % (dist.get_rank(), os.getpid(), pid))
    dist.destroy_process_group()
"""


@pytest.mark.wheels
@pytest.mark.timeout(300)
def test_torchruns_ranks_and_their_dataloader_workers_are_told_apart(tmp_path, environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = Path(python_for("torch-2.13")).with_name("torchrun")
    options = (
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--local-addr=127.0.0.1",
    )
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    recorded = record(tmp_path, torchrun, *options, script(tmp_path, TRAINING), cwd=tmp_path, env=environment)
    assert (recorded.status, recorded.findings("error")) == (0, []), recorded.stderr
    workers = re.findall(r"^(\d) (\d+) (\d+)$", recorded.stdout, re.M)
    assert sorted(rank for rank, _, _ in workers) == ["0", "0", "1", "1"]
    for rank, trainer, pid in workers:
        worker, (parent, _) = check_worker(recorded, pid, 53), locks_of(recorded, trainer)
        assert (worker["parent"], parent["rank"]) == (parent["id"], int(rank))
