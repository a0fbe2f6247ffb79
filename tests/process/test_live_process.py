"""LiveProcess and LiveMemory, checked against what a real process says of itself."""

import ast
import os
import signal
import sys
import time

import pytest
from gilscope.tracer.binary.cpu import CPU
from gilscope.tracer.process.live import LiveProcess
from gilscope.tracer.process.live_space import LiveAddressSpace
from gilscope.tracer.process.memory import Unreadable

from tests.machine import SLOWDOWN
from tests.snapshot.stuck import running

PROGRAM = r"""
import ctypes, mmap, os, sys, threading
libc = ctypes.CDLL(None)
pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
end = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
pages[mmap.PAGESIZE - 8 : mmap.PAGESIZE] = bytes(range(1, 9))
pipe, _ = os.pipe()
file = open(sys.executable, "rb")
named = threading.Event()

def read():
    libc.prctl(15, b"odd) name\n")
    named.set()
    os.read(pipe, 77)

reader = threading.Thread(target=read, daemon=True)
reader.start()
named.wait()
libc.munmap(ctypes.c_void_p(end), mmap.PAGESIZE)
print("ready")
print(dict(end=end, reader=reader.native_id, pipe=pipe, inode=os.fstat(pipe).st_ino, file=file.fileno()))
exec(input())
"""


def eventually(condition):
    deadline = time.monotonic() + 20 * SLOWDOWN
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


class Child:
    def __init__(self, process, space):
        self.process = process
        self.view = LiveProcess(process.pid, space)
        vars(self).update(ast.literal_eval(process.stdout.readline().decode()))
        eventually(lambda: self.is_reading(self.reader) and self.is_reading(process.pid))

    def is_reading(self, tid):
        return (call := self.view.syscall(tid)) and call.number == CPU.syscalls["read"]

    def run(self, line):
        self.process.stdin.write(line.encode() + b"\n")
        self.process.stdin.flush()


@pytest.fixture
def child():
    with running(sys.executable, "-uc", PROGRAM) as process, LiveAddressSpace(process.pid) as space:
        yield Child(process, space)


def test_threads_have_their_ids_names_and_system_calls(child):
    view, pid = child.view, child.process.pid
    assert view.thread_ids() == sorted([pid, child.reader])
    status = view.thread_status(child.reader)
    assert (status.tid, status.ns_tid, status.pid) == (child.reader, child.reader, pid)
    assert (status.name, status.state) == ("odd) name\n", "S")
    call = view.syscall(child.reader)
    assert (call.arguments[0], call.arguments[2]) == (child.pipe, 77)
    view.space.refresh()
    assert view.space.module_at(call.pc).binary.soname.startswith(("libc.", "libpthread."))


def test_a_thread_that_runs_has_no_system_call_and_its_counts_grow(child):
    view, pid = child.view, child.process.pid
    asleep, switches = view.schedule(child.reader), view.thread_status(child.reader).switches
    before = view.schedule(pid), view.coarse_cpu_time_ns(pid)
    child.run("while True: pass")
    eventually(lambda: view.coarse_cpu_time_ns(pid) > before[1] + 30_000_000)
    assert (view.syscall(pid), view.is_asleep(pid), view.thread_status(pid).state) == (None, False, "R")
    assert before[0] is None or view.schedule(pid).running_ns > before[0].running_ns
    assert view.is_asleep(child.reader)
    assert (view.schedule(child.reader), view.thread_status(child.reader).switches) == (asleep, switches)


def test_a_stopped_thread_says_so(child):
    child.process.send_signal(signal.SIGSTOP)
    eventually(lambda: child.view.thread_status(child.reader).state == "T")


def test_memory_is_read_up_to_the_end_of_its_mapping(child):
    ends = child.view.mapping_ends()
    assert child.end in ends
    assert ends == sorted(ends)
    with child.view.open_memory() as memory:
        assert memory.read_upto(child.end - 8, 100) == memory.read(child.end - 8, 8) == bytes(range(1, 9))
        assert (memory.u32(child.end - 8), memory.u64(child.end - 8)) == (0x04030201, 0x0807060504030201)
        with pytest.raises(Unreadable):
            memory.read(child.end - 8, 9)
    assert memory.read_upto(child.end - 8, 8) == b""


def test_memory_does_not_follow_an_exec(child):
    with child.view.open_memory() as memory:
        child.run("os.execv(sys.executable, [sys.executable, '-uc', 'print(1); input()'])")
        assert child.process.stdout.readline() == b"1\n"
        sp = eventually(lambda: child.view.syscall(child.process.pid)).sp
        with child.view.open_memory() as fresh:
            assert (len(fresh.read_upto(sp, 8)), memory.read_upto(sp, 8)) == (8, b"")


def test_descriptors_say_what_they_refer_to(child):
    descriptors = child.view.descriptors()
    assert descriptors[child.pipe] == f"pipe:[{child.inode}]"
    assert descriptors[child.file] == os.path.realpath(sys.executable)


def test_a_process_is_read_after_its_main_thread_has_ended(child):
    view = child.view
    child.run(f"libc.syscall({CPU.syscalls['exit']}, 0)")
    eventually(lambda: view.thread_status(view.pid).state == "Z")
    assert child.end in view.mapping_ends()
    assert child.pipe in view.descriptors()
    with view.open_memory() as memory:
        assert memory.u32(child.end - 8) == 0x04030201


def test_a_process_that_is_gone_gives_nothing(child):
    view, tid = child.view, child.reader
    child.process.kill()
    child.process.wait()
    assert (view.thread_ids(), view.mapping_ends(), view.descriptors()) == ([], [], {})
    assert (view.thread_status(tid), view.syscall(tid), view.schedule(tid)) == (None, None, None)
    assert (view.is_asleep(tid), view.coarse_cpu_time_ns(tid)) == (False, 0)
    with pytest.raises(Unreadable, match="gone"):
        view.open_memory()


def test_registers_come_from_the_reader_and_are_optional(child):
    pid, space = child.view.pid, child.view.space
    assert child.view.registers() == {}
    assert LiveProcess(pid, space, lambda pid: {pid: b"raw"}).registers() == {pid: b"raw"}
    assert LiveProcess(pid, space, lambda pid: os.read(-1, 1)).registers() == {}
