"""Runs a plan on a child with perf's uprobes, which record registers and need no BPF."""

import ctypes
import fcntl
import mmap
import os
import platform
import shutil
import struct
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from gilscope.tracer.binary.cpu import CPU
from gilscope.tracer.process.live_space import LiveAddressSpace
from gilscope.tracer.sources.ops import Hint, Op, Probe

PROGRAMS = Path(__file__).parent.parent / "programs"

# perf's numbers for the result, the first two arguments and the stack pointer.
_REGISTERS = {"x86_64": (0, 5, 4, 7), "aarch64": (0, 0, 1, 31)}[platform.machine()]
# The same for each word of x86-64's struct pt_regs, which an inlined copy's arguments may be in.
_PT_REGS = (23, 22, 21, 20, 6, 1, 19, 18, 17, 16, 0, 2, 3, 4, 5)
_SAMPLED = sorted({*_REGISTERS, *_PT_REGS})
_SAMPLE_ID_AND_REGISTERS = 1 << 6 | 1 << 12
_SET_OUTPUT, _GET_ID = 0x2405, 0x80082407
_RING_BYTES = 1 << 22


def compile_program(output, *arguments, compiler=("cc",)):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}: apt-get install build-essential")
    subprocess.run([*compiler, "-o", output, *arguments], check=True)
    return output


@dataclass
class Call:
    probe: Probe
    first: int
    second: int
    result: int | None = None


class ProbedChild:
    """A program that has printed its objects' addresses, and waits for a line."""

    def __init__(self, process):
        self.process = process
        fields = (field.split("=") for field in process.stdout.readline().decode().split())
        self.objects = {name: int(address, 16) for name, address in fields}
        self.space = LiveAddressSpace(process.pid)
        self.space.refresh()

    def run(self, plans):
        """The calls that the probes of each binary saw, with the results that match by stack pointer."""
        with ExitStack() as stack:
            events = {}
            for binary, probes in plans.items():
                for probe in probes:
                    events[fd := _open_uprobe(binary, probe, self.process.pid)] = probe
                    stack.callback(os.close, fd)
            first, *others = events
            ring = stack.enter_context(mmap.mmap(first, mmap.PAGESIZE + _RING_BYTES))
            for fd in others:
                fcntl.ioctl(fd, _SET_OUTPUT, first)
            by_id = {
                int.from_bytes(fcntl.ioctl(fd, _GET_ID, bytes(8)), "little"): events[fd] for fd in events
            }
            self.process.stdin.write(b"\n")
            assert self.process.stdout.readline() == b"done\n"
            (head,) = struct.unpack_from("<Q", ring, 1024)
            assert head < _RING_BYTES // 2
            return _calls(ring[mmap.PAGESIZE : mmap.PAGESIZE + head], by_id)

    def tally(self, calls):
        """How often each (op, object, result) was seen, for the objects that the program named."""
        names = {address: name for name, address in self.objects.items()}

        def result(call):
            return None if call.result is None else names.get(call.result, ctypes.c_int(call.result).value)

        return Counter((c.probe.op, names[c.first], result(c)) for c in calls if c.first in names)


@contextmanager
def started(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield ProbedChild(process)
        finally:
            process.kill()


def _open_uprobe(binary, probe, pid):
    kind = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
    path = ctypes.create_string_buffer(f"/proc/self/fd/{binary.fd}".encode())
    attributes = ctypes.create_string_buffer(128)
    struct.pack_into("<IIQQQ", attributes, 0, kind, 128, 0, 1, _SAMPLE_ID_AND_REGISTERS)
    mask = sum(1 << number for number in _SAMPLED)
    struct.pack_into("<QQQQ", attributes, 56, ctypes.addressof(path), probe.offset, 0, mask)
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    fd = syscall(CPU.syscalls["perf_event_open"], attributes, pid, -1, -1, ctypes.c_ulong(0))
    assert fd >= 0, f"{probe} was refused: {os.strerror(ctypes.get_errno())}"
    return fd


def _calls(samples, by_id):
    calls, pending = [], {}
    for kind, event, *values in struct.iter_unpack(f"<I4xQ8x{len(_SAMPLED)}Q", samples):
        assert kind == 9  # PERF_RECORD_SAMPLE
        result, first, second, sp = (values[_SAMPLED.index(number)] for number in _REGISTERS)
        probe = by_id[event]
        if probe.arguments:
            first = values[_SAMPLED.index(_PT_REGS[probe.arguments[0]])]
        if Hint.FROM_FRAME_POINTER in probe.hint:
            sp = values[_SAMPLED.index(6)]
        if probe.op in (Op.RESULT, Op.ONCE_DONE):
            if call := pending.pop(sp, None):
                call.result = first if Hint.IN_ARGUMENT in probe.hint else result
        elif Hint.ONLY_TRIES in probe.hint:
            continue  # It repeats the call that led to it, or is of no PyThread lock.
        elif probe.op is Op.SEM_TRIED:
            calls.append(Call(probe, first, second, result))
        else:
            calls.append(Call(probe, first, second))
            if probe.op in _WITH_RESULT:
                pending[sp + probe.pushed] = calls[-1]
    return calls


_WITH_RESULT = {
    *(Op.MUTEX_TRY, Op.RW_TRY_READ, Op.RW_TRY_WRITE, Op.SEM_WAIT, Op.SEM_TRY, Op.GUARD_ACQUIRE, Op.ONCE),
    *(Op.LOCK_ACQUIRE, Op.RLOCK_ACQUIRE, Op.PYTHREAD_ACQUIRE),
}
