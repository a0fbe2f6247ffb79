"""What root's power is used for, and what can't reach it or leak from it."""

import io
import json
import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
from gilscope.tracefile import chunks

from gilscope.base.compression import zstd
from tests.live.harness import (
    GILSCOPE,
    Recorded,
    library,
    record,
    run,
    running,
    script,
    tell,
)
from tests.live.users import as_user, finished
from tests.pythons import python_for
from tests.vm.debian import unpack_sudo_rs

pytestmark = pytest.mark.live

CALLER, OTHER = 54321, 54322  # ids that need no account
AS_SUDO = {"SUDO_UID": str(CALLER), "SUDO_GID": str(CALLER)}
WAITING = "print(flush=True); input()"


@pytest.fixture(params=["sudo", pytest.param("sudo-rs", marks=pytest.mark.matrix)])
def sudo(request):
    if request.param == "sudo":
        yield shutil.which("sudo") or pytest.skip("needs sudo")
        return
    with tempfile.TemporaryDirectory() as root:
        Path(root).chmod(0o755)
        yield unpack_sudo_rs(Path(root))


def test_under_sudo_the_command_runs_as_the_caller_who_owns_the_trace(folder, tmp_path, sudo):
    """The account, its rule and the set-user-ID copy exist only in a mount namespace of the test's own."""
    files = {
        "passwd": f"root:*:0:0::/root:/bin/sh\ncaller:*:{CALLER}:{CALLER}::/home/caller:/bin/sh\n",
        "group": f"root:x:0:\ncaller:x:{CALLER}:\nextra:x:{OTHER}:caller\n",
        "sudoers": f"caller ALL=(root) NOPASSWD: {GILSCOPE}\n",
        "pam.d/sudo": "".join(f"{each} required pam_permit.so\n" for each in ("auth", "account", "session")),
    }
    (tmp_path / "etc/pam.d").mkdir(parents=True)
    for name, text in files.items():
        script(tmp_path / "etc", text, name).chmod(0o440 if name == "sudoers" else 0o644)
    mounts = (
        f"mount -t overlay -o lowerdir={tmp_path}/etc:/etc overlay /etc && "
        f"mount -t tmpfs tmpfs /mnt && install -m 4755 {sudo} /mnt/sudo &&"
    )
    source = """
        import json, os
        powers = [line.split()[1] for line in open("/proc/self/status") if line[:6] in ("CapPrm", "CapEff")]
        ids = [*os.getresuid(), *os.getresgid()]
        print(json.dumps([ids, sorted(os.getgroups()), os.environ["HOME"], [int(p, 16) for p in powers]]))
    """
    caller = "setpriv", f"--reuid={CALLER}", f"--regid={CALLER}", "--init-groups"
    command = "/mnt/sudo", "-n", GILSCOPE, "record", "--", python_for("debian"), script(folder, source)
    done = finished("unshare", "-m", "sh", "-c", f'{mounts} exec "$@"', "sh", *caller, *command, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[CALLER] * 6, [CALLER, OTHER], "/home/caller", [0, 0]]
    trace = (folder / "run.gilscope").stat()
    assert (trace.st_uid, trace.st_gid, trace.st_mode & 0o7777) == (CALLER, CALLER, 0o600)


def test_a_link_that_another_user_planted_is_not_followed(folder):
    precious = script(folder, "precious", "precious")
    (folder / "out").symlink_to(precious)
    os.lchown(folder / "out", OTHER, OTHER)
    command = "--force", "-o", "out", "--", python_for("debian"), "-c", "print('ran')"
    done = run("record", *command, cwd=folder, env={**os.environ, **AS_SUDO})
    assert (done.returncode, done.stdout, precious.read_text()) == (2, "", "precious")
    assert "symbolic link" in done.stderr


def can_be_run_by_all():
    return finished(*as_user(CALLER), GILSCOPE, "--version").returncode == 0


@pytest.mark.full
def test_these_capabilities_suffice_without_root_and_a_missing_one_is_named(folder):
    if not can_be_run_by_all():
        pytest.skip("gilscope is installed where other users can't read it")
    from gilscope.tracer.sources.ebpf.syscalls import has_uprobe_multi

    # perf_event_open wants CAP_SYS_ADMIN for a uprobe on many kernels.
    needed = ["bpf", "perfmon"] + ["sys_admin"] * (not has_uprobe_multi())
    reading = ["sys_ptrace", "dac_read_search"]

    def attempt(capabilities, *arguments):
        return finished(*as_user(CALLER, capabilities), GILSCOPE, "record", *arguments, cwd=folder)

    done = attempt(needed, "-o", "own", "--", python_for("debian"), "-c", "")
    assert done.returncode == 0, done.stderr
    assert Recorded(folder / "own").thread("MainThread")["gil_acquisitions"] > 0
    with running(*as_user(OTHER), python_for("debian"), "-c", WAITING) as target:
        target.stdout.readline()
        attach = "--duration", 0.1, "-p", target.pid
        done = attempt(needed + reading, *attach)
        assert done.returncode == 0, done.stderr
        for missing in ["bpf", "perfmon", *reading]:
            done = attempt({"bpf", "perfmon", *reading} - {missing}, *attach)
            assert (done.returncode, f"CAP_{missing.upper()}" in done.stderr) == (2, True), done.stderr


def test_without_privileges_a_command_is_still_recorded_and_attaching_points_to_dump(folder):
    if not can_be_run_by_all():
        pytest.skip("gilscope is installed where other users can't read it")
    unprivileged = *as_user(CALLER), GILSCOPE, "record"
    done = finished(*unprivileged, "--", python_for("debian"), "-c", "", cwd=folder)
    assert (done.returncode, "using --engine preload" in done.stderr) == (0, True), done.stderr
    assert Recorded(folder / "run.gilscope").thread("MainThread")["gil_acquisitions"] > 0
    with running(*as_user(CALLER), python_for("debian"), "-c", WAITING) as target:
        target.stdout.readline()
        done = finished(*unprivileged, "-o", "attached", "-p", target.pid, cwd=folder)
    assert (done.returncode, "gilscope dump" in done.stderr) == (2, True), done.stderr


def inflated(path):
    """The file, and every part of every chunk in it."""
    data = path.read_bytes()
    with path.open("rb") as file:
        found, damage = chunks.scan(file.fileno(), len(data))
        payloads = [io.BytesIO(chunks.load(file.fileno(), chunk)) for chunk in found]
    assert not damage
    for payload in payloads:
        while head := payload.read(8):
            data += zstd.decompress(payload.read(struct.unpack("<II", head)[0]))
    return data


def test_a_trace_holds_no_secret_from_the_stack_the_heap_the_arguments_or_the_environment(tmp_path):
    native = """
        #include <pthread.h>
        #include <string.h>
        static pthread_mutex_t vault_mutex;
        void with_secret(const char *secret, void (*then)(void)) {
            volatile char copy[4096];
            for (int i = 0; i < 4096; i++) copy[i] = secret[i % strlen(secret)];
            pthread_mutex_lock(&vault_mutex);
            then();
            copy[0] = 0;
        }
    """
    source = """
        import ctypes, os, sys, threading
        def inside(secret=sys.argv[2]):
            with threading.Lock():
                print(flush=True)
                input()
                os.abort()
        ctypes.CDLL(sys.argv[1]).with_secret(os.environ["TOKEN"].encode(), ctypes.CFUNCTYPE(None)(inside))
    """
    secret = "hunter2-Zq8v"
    command = (
        python_for("debian"),
        script(tmp_path, source),
        library(tmp_path, native, name="vault.c"),
        secret,
    )
    options = {"env": {**os.environ, "TOKEN": secret}, "cwd": tmp_path, "stderr": subprocess.DEVNULL}
    with running(GILSCOPE, "record", "--", *command, **options) as recorder:
        recorder.stdout.readline()
        assert run("dump", "-o", tmp_path / "dump", "-p", recorder.pid).returncode == 0
        tell(recorder)
        assert recorder.wait() == 134
    words = [(secret * 2)[start : start + 8].encode() for start in range(len(secret))]
    numbers = [str(int.from_bytes(word, "little")).encode() for word in words]
    for name in ("run.gilscope", "dump"):
        data = inflated(tmp_path / name)
        assert b"with_secret" in data
        assert [form for form in (*words, *numbers, *(w.hex().encode() for w in words)) if form in data] == []


@pytest.mark.parametrize("engine", ["builtin", pytest.param("bcc", marks=pytest.mark.full)])
def test_nothing_is_imported_compiled_or_run_from_the_working_folder_or_the_targets(tmp_path, engine):
    if engine == "bcc":
        pytest.importorskip("bcc")
    work, tripped = tmp_path / "work", tmp_path / "tripped"
    work.mkdir()
    modules = "gilscope numpy bcc pycxxfilt rich backports json ctypes resource sitecustomize matplotlib"
    for name in modules.split():
        script(work, f"open({str(tripped)!r}, 'a').write({name!r})", f"{name}.py")
    for name in ("gilscope.h", "helpers.h", "uprobes.h"):
        script(work, "#error taken from the working folder", name)
    for name in ("c++filt", "addr2line", "clang", "python3", "latex"):
        script(work, f"#!/bin/sh\necho {name} >> {tripped}", name).chmod(0o755)
    script(work, "text.usetex: True", "matplotlibrc")
    native = f"""
        #include <mutex>
        #include <stdio.h>
        #include <stdlib.h>
        namespace space {{ std::mutex guard; }}
        __attribute__((constructor)) static void loaded() {{
            std::lock_guard<std::mutex> hold(space::guard);
            if (!getenv("IS_TARGET")) fclose(fopen("{tripped}", "a"));
        }}
    """
    built = library(work, native)
    for name in ("libstdc++.so.6", "libbcc.so.0"):
        shutil.copy(built, work / name)
    command = "env", "IS_TARGET=1", python_for("debian"), "-I", "-c", f"import ctypes; ctypes.CDLL('{built}')"
    recorded = record(tmp_path, *command, flags=("--engine", engine), cwd=work)
    assert recorded.status == 0, recorded.stderr
    assert b"space::guard" in inflated(recorded.path)  # so the demangler ran
    if engine == "builtin":
        assert run("plot", recorded.path, "-o", "plot.png", cwd=work).returncode == 0
    assert not tripped.exists()


HOSTILE = "\x1b]0;x\x07\x1b[31m\x9b\u202e[/b][red]$\\frac{$</script><img src=x onerror=y>"


def test_hostile_names_from_a_real_process_stay_text_everywhere(tmp_path):
    source = f"""
        import threading, time
        name = {HOSTILE!r}
        open("/proc/self/comm", "w").write(name)
        a, b = threading.Lock(), threading.Lock()
        def nest(outer, inner):
            with outer:
                barrier.wait()
                inner.acquire()
        nest.__code__ = nest.__code__.replace(co_name=name, co_qualname=name, co_filename=name)
        barrier = threading.Barrier(3)
        for locks in ((a, b), (b, a)):
            threading.Thread(target=nest, args=locks, name=name).start()
        barrier.wait()
        print(flush=True)
    """
    command = python_for("debian"), script(tmp_path, source, "\x1b[31m<img src=x>.py")
    recorded = record(tmp_path, *command, flags=("--stop-on", "deadlock"))
    sides = recorded.finding("deadlock")["evidence"]
    assert {side["thread"] for side in sides} == {HOSTILE}
    assert HOSTILE in {frame["function"] for frame in sides[0]["stack"]}
    texts = [recorded.stderr, recorded.trace.report(full_stacks=True)]
    with running(*command) as target:
        target.stdout.readline()
        texts += [
            run("top", "-p", target.pid, "--duration", 1.5).stdout,
            run("dump", "-p", target.pid).stdout,
        ]
    for text in texts:
        assert "[/b][red]" in text
        assert not set(text) & set("\x1b\x07\x9b\u202e")
    figure = recorded.trace.plot()
    figure.savefig(tmp_path / "plot.png")  # as math, the name would not parse
    labels = [text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))]
    assert not set("".join(labels)) & set("\x1b\x07\x9b\u202e")
    recorded.trace.export("html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("onerror" in page, "<img" in page) == (True, False)
