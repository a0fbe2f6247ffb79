"""Building and running the native programs that these tests read."""

import ctypes
import os
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

from gilscope.tracefile.records import Owner
from gilscope.tracer.binary.cpu import CPU
from gilscope.tracer.process.live import LiveMemory
from gilscope.tracer.process.live_space import LiveAddressSpace
from gilscope.tracer.stacks.symbolize import describe
from gilscope.tracer.stacks.unwind import unwind

SOURCE = Path(__file__).parent.parent / "programs" / "native_frames.cc"
SINGLESTEP, GETREGSET, SEIZE, INTERRUPT, DETACH, WALL = 9, 0x4204, 0x4206, 0x4207, 17, 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


def ptrace(*arguments):
    assert libc.ptrace(*map(ctypes.c_long, (*arguments, 0, 0)[:4])) == 0, os.strerror(ctypes.get_errno())


def line_of(text):
    return next(n for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if text in line)


def library(path, source, *flags):
    command = ["gcc", "-shared", "-fPIC", "-O1", "-xc", "-", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return path


class Target:
    def __init__(self, process):
        self.process, self.pid = process, process.pid
        self.await_line()
        self.memory = LiveMemory(self.pid)
        self.space = LiveAddressSpace(self.pid)
        self.space.refresh(10)

    def await_line(self):
        """Waits until a thread has printed its line and sleeps in read(0)."""
        self.printed = [int(word, 16) for word in self.process.stdout.readline().split()]
        while True:
            assert self.process.poll() is None
            for task in Path(f"/proc/{self.pid}/task").iterdir():
                call = (task / "syscall").read_text().split()
                if call[:2] == [str(CPU.syscalls["read"]), "0x0"]:
                    self.tid = int(task.name)
                    self.sp_and_pc = {CPU.sp: int(call[-2], 16), CPU.pc: int(call[-1], 16)}
                    return
            os.sched_yield()

    def resume(self):
        self.process.stdin.write(b"x")
        self.process.stdin.flush()

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def stopped(self):
        ptrace(SEIZE, self.tid)
        ptrace(INTERRUPT, self.tid)
        os.waitpid(self.tid, WALL)
        try:
            yield
        finally:
            ptrace(DETACH, self.tid)

    def step(self):
        ptrace(SINGLESTEP, self.tid)
        os.waitpid(self.tid, WALL)

    def registers(self):
        raw = ctypes.create_string_buffer(512)
        vector = ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(raw), len(raw)))
        ptrace(GETREGSET, self.tid, 1, ctypes.addressof(vector))
        return CPU.from_pt_regs(raw.raw)

    def capture(self, registers=None):
        if registers is None:
            with self.stopped():
                registers = self.registers()
        return registers, registers[CPU.sp], self.memory.read_upto(registers[CPU.sp], 1 << 16)

    def unwind(self, registers=None):
        return unwind(self.space, *self.capture(registers))

    def frames(self):
        return [describe(frame, Owner.PROGRAM) for frame in self.unwind()[0]]
