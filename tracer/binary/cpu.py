"""What differs between CPUs, one row for each. Registers go by their DWARF numbers."""

from __future__ import annotations

import os
import struct
from dataclasses import dataclass
from functools import cached_property

from ...base.errors import HostError


@dataclass(frozen=True)
class Cpu:
    name: str  # as uname gives it
    machine: int  # e_machine
    sp: int
    pc: int
    fp: int
    link: int | None  # the register in which a call leaves its return address, if it doesn't push it
    preserved: frozenset[int]  # across calls, by the ABI
    pt_regs: tuple[int | None, ...]  # the register in each word of the kernel's struct pt_regs
    code_mask: int  # the bits of a return address that are no signature
    sigreturn: tuple[bytes, int] | None  # a signal trampoline with no CFI, and its pt_regs' distance from sp
    got_relocations: tuple[int, int]  # GLOB_DAT and JUMP_SLOT
    relative_relocation: int
    mutex_size: int  # of glibc's pthread_mutex_t
    syscalls: dict[str, int]
    # How a system call is made: its instruction, and the registers of its number, arguments and result.
    call_instruction: bytes
    call_number: int
    call_arguments: tuple[int, ...]
    call_result: int
    # Where a signal's trampoline has the interrupted registers: their distance from sp, and their order.
    signal_registers: tuple[int, tuple[int, ...]]

    def from_pt_regs(self, raw: bytes) -> dict[int, int]:
        """Returns the registers in a struct pt_regs, by DWARF number."""
        words = struct.unpack_from(f"<{min(len(raw) // 8, len(self.pt_regs))}Q", raw)
        return {n: word for n, word in zip(self.pt_regs, words, strict=False) if n is not None}

    def syscall_name(self, number: int) -> str:
        return self._syscall_names.get(number) or f"syscall {number}"

    @cached_property
    def _syscall_names(self) -> dict[int, str]:
        return {number: name for name, number in self.syscalls.items()}


# The calls that we make or watch, or that a thread can sleep in: their numbers on x86-64 and on arm64.
_SYSCALLS: dict[str, tuple[int, int | None]] = {
    "read": (0, 63), "write": (1, 64), "open": (2, None), "close": (3, 57), "stat": (4, None),
    "fstat": (5, 80), "lstat": (6, None), "poll": (7, None), "mmap": (9, 222), "mprotect": (10, 226),
    "munmap": (11, 215), "ioctl": (16, 29), "pread64": (17, 67), "pwrite64": (18, 68), "readv": (19, 65),
    "writev": (20, 66), "select": (23, None), "sched_yield": (24, 124), "msync": (26, 227),
    "madvise": (28, 233), "pause": (34, None), "nanosleep": (35, 101), "getpid": (39, 172),
    "sendfile": (40, 71), "connect": (42, 203), "accept": (43, 202), "sendto": (44, 206),
    "recvfrom": (45, 207), "sendmsg": (46, 211), "recvmsg": (47, 212), "clone": (56, 220),
    "fork": (57, None), "vfork": (58, None), "execve": (59, 221), "exit": (60, 93), "wait4": (61, 260),
    "kill": (62, 129), "semop": (65, 193), "msgsnd": (69, 189), "msgrcv": (70, 188), "fcntl": (72, 25),
    "flock": (73, 32), "fsync": (74, 82), "fdatasync": (75, 83), "ptrace": (101, 117),
    "rt_sigtimedwait": (128, 137), "rt_sigsuspend": (130, 133), "prctl": (157, 167), "gettid": (186, 178),
    "futex": (202, 98), "io_getevents": (208, 4), "getdents64": (217, 61), "restart_syscall": (219, 128),
    "semtimedop": (220, 192), "clock_nanosleep": (230, 115), "exit_group": (231, 94),
    "epoll_wait": (232, None), "tgkill": (234, 131), "mq_timedsend": (242, 182),
    "mq_timedreceive": (243, 183), "waitid": (247, 95), "openat": (257, 56), "newfstatat": (262, 79),
    "pselect6": (270, 72), "ppoll": (271, 73), "splice": (275, 76), "epoll_pwait": (281, 22),
    "accept4": (288, 242), "recvmmsg": (299, 243), "sendmmsg": (307, 269), "getrandom": (318, 278),
    "execveat": (322, 281), "statx": (332, 291), "bpf": (321, 280), "perf_event_open": (298, 241),
    "io_uring_enter": (426, 426), "pidfd_open": (434, 434), "clone3": (435, 435), "openat2": (437, 437),
    "epoll_pwait2": (441, 441), "futex_waitv": (449, 449), "memfd_create": (319, 279),
}  # fmt: skip

X86_64 = Cpu(
    name="x86_64",
    machine=62,
    sp=7,
    pc=16,
    fp=6,
    link=None,
    preserved=frozenset({3, 6, 12, 13, 14, 15}),
    # r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss
    pt_regs=(15, 14, 13, 12, 6, 3, 11, 10, 9, 8, 0, 2, 1, 4, 5, None, 16, None, None, 7, None),
    code_mask=(1 << 64) - 1,
    sigreturn=None,
    got_relocations=(6, 7),
    relative_relocation=8,
    mutex_size=40,
    syscalls={name: n for name, (n, _) in _SYSCALLS.items()},
    call_instruction=bytes.fromhex("0f05"),
    call_number=0,
    call_arguments=(5, 4, 1, 10, 8, 9),
    call_result=0,
    signal_registers=(40, (*range(8, 16), 5, 4, 6, 3, 1, 0, 2, 7, 16)),
)

ARM64 = Cpu(
    name="aarch64",
    machine=183,
    sp=31,
    pc=32,
    fp=29,
    link=30,
    preserved=frozenset(range(19, 30)),
    pt_regs=(*range(33), None),  # x0 to x30, sp, pc, pstate
    # The kernel maps nothing above 48 bits unless asked to, and pointer authentication signs above that.
    code_mask=(1 << 48) - 1,
    # mov x8, #139; svc #0. The registers follow a siginfo, a ucontext's head and the fault address.
    sigreturn=(bytes.fromhex("681180d2010000d4"), 128 + 176 + 8),
    got_relocations=(1025, 1026),
    relative_relocation=1027,
    mutex_size=48,
    syscalls={name: n for name, (_, n) in _SYSCALLS.items() if n is not None},
    call_instruction=bytes.fromhex("010000d4"),
    call_number=8,
    call_arguments=tuple(range(6)),
    call_result=0,
    signal_registers=(128 + 176 + 8, tuple(range(33))),
)

BY_MACHINE = {cpu.machine: cpu for cpu in (X86_64, ARM64)}


def _this_cpu() -> Cpu:
    name = os.uname().machine
    for cpu in BY_MACHINE.values():
        if cpu.name == name:
            return cpu
    raise HostError(f"gilscope can't trace on {name}.", "Record on an x86-64 or arm64 host.")


CPU = _this_cpu()
