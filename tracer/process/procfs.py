"""What /proc says of processes and threads. Each reader returns None, or nothing, for one that is gone."""

from __future__ import annotations

import errno
import os
import platform
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

from ...base.errors import HostError, TargetError
from ...tracefile.levels import Level
from ...tracefile.records import Header
from ..binary.cpu import CPU
from . import yama
from .host import Relations
from .view import Schedule, Syscall, ThreadStatus

RANK_VARIABLES = (b"RANK", b"OMPI_COMM_WORLD_RANK", b"PMI_RANK", b"SLURM_PROCID")
_PYTHON = re.compile(r"python[\d.]*[a-z]{0,2}")
_STATUS = re.compile(rb"\n(State|Tgid|NSpid|(?:non)?voluntary_ctxt_switches):\s*(.*)")
_EXEC_START = re.compile(rb"\nse\.exec_start *: *(\d+)\.(\d{6})\n")
_PF_EXITING, _PF_IO_WORKER, _PF_FORKNOEXEC = 0x4, 0x10, 0x40
_SHORT_FILE_BYTES = 4096
_MAX_CLOCKS = 16
# FUTEX_WAIT and FUTEX_WAIT_BITSET, if private or on the real-time clock. Without a flag, it may be a poll.
FUTEX_WAITS = {op | flags for op in (0, 9) for flags in (0x80, 0x100, 0x180)}
_TICK_NS = 1_000_000_000 // os.sysconf("SC_CLK_TCK")


def _read(path: str, *, is_short: bool = False) -> bytes:
    """Returns a file's bytes, or none if it is gone. Path.read_bytes takes three times as long.

    A short file is one that the kernel gives whole at the first read, so that no second is needed.
    """
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            if is_short:
                return os.read(fd, _SHORT_FILE_BYTES)
            return b"".join(iter(partial(os.read, fd, 4096), b""))
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # which say nothing of the process
            raise
        return b""


def read_text(path: str) -> str:
    """Returns the text of a file in /proc, or none if it is gone or we may not read it."""
    return _read(path).decode(errors="replace")


def _stat(path: str) -> list[bytes]:
    """Returns the fields of a stat file from the third on. The second is a name, and may hold anything."""
    return _read(f"{path}/stat", is_short=True).rpartition(b")")[2].split()


def thread_ids(pid: int) -> list[int]:
    try:
        return sorted(map(int, os.listdir(f"/proc/{pid}/task")))  # noqa: PTH208
    except OSError:
        return []


def is_io_worker(pid: int, tid: int) -> bool:
    """Whether a thread is one of io_uring's, which stays in the kernel and never runs the job's code."""
    fields = _stat(f"/proc/{pid}/task/{tid}")
    return bool(fields and int(fields[6]) & _PF_IO_WORKER)


def task_folders(pid: int) -> Iterator[Path]:
    """Yields the process's folder in /proc, then its threads': an ended main thread shows no memory."""
    yield Path(f"/proc/{pid}")
    with suppress(FileNotFoundError, ProcessLookupError):
        # Only /proc/TID has map_files; /proc/PID/task/TID does not.
        yield from [Path("/proc", task.name) for task in Path(f"/proc/{pid}/task").iterdir()]


def mapping_ends(folder: Path) -> list[int]:
    """Returns where each mapping ends, in order, as one of `task_folders` shows them."""
    return [int(end, 16) for end in re.findall(rb"^\w+-(\w+)", _read(f"{folder}/maps"), re.M)]


def descriptors(folder: Path) -> dict[int, str]:
    """Returns what each open file descriptor links to, as one of `task_folders` shows them."""
    with suppress(PermissionError):
        return readable_descriptors(folder)
    return {}


def readable_descriptors(folder: Path) -> dict[int, str]:
    """Returns the same as `descriptors`, but raises PermissionError if we may not read them."""
    links = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        for number in os.listdir(f"{folder}/fd"):  # noqa: PTH208
            with suppress(FileNotFoundError):  # it was closed meanwhile
                links[int(number)] = os.readlink(f"{folder}/fd/{number}")  # noqa: PTH115
    return links


def task(pid: int, tid: int) -> ThreadStatus | None:
    folder = f"/proc/{pid}/task/{tid}"
    status = dict(_STATUS.findall(_read(f"{folder}/status")))
    if b"State" not in status:
        return None
    return ThreadStatus(
        tid=tid,
        pid=int(status[b"Tgid"]),
        ns_tid=int(status[b"NSpid"].split()[-1]) if status.get(b"NSpid") else tid,
        name=_read(f"{folder}/comm", is_short=True).removesuffix(b"\n").decode(errors="replace"),
        state=status[b"State"][:1].decode(),
        switches=sum(int(value) for key, value in status.items() if key.endswith(b"switches")),
    )


def syscall(pid: int, tid: int) -> Syscall | None:
    """Returns where a thread entered the kernel, or None while it runs."""
    fields = _read(f"/proc/{pid}/task/{tid}/syscall", is_short=True).split()
    if len(fields) < 3:
        return None
    number, *arguments, sp, pc = [int(field, 0) for field in fields]
    if number == CPU.syscalls["restart_syscall"]:
        number = resumed_call(arguments) or number
    return Syscall(number, tuple(arguments), sp, pc) if sp else None


def shows_syscall(pid: int, tid: int) -> bool:
    """Whether the kernel says where a thread sleeps. gVisor doesn't."""
    return Path(f"/proc/{pid}/task/{tid}/syscall").exists()


def resumed_call(arguments: Sequence[int]) -> int | None:
    """Returns the call that a stop interrupted, as far as its arguments tell. bpf/scheduler.h repeats this.

    The kernel resumes only a timed futex wait, a sleep or a poll in this way.
    """
    if arguments[0] < _MAX_CLOCKS:
        return CPU.syscalls["clock_nanosleep"] if arguments[2] else None
    return CPU.syscalls["futex"] if arguments[1] & 0xFFFFFFFF in FUTEX_WAITS and arguments[3] else None


def is_asleep(pid: int, tid: int) -> bool:
    """Whether a thread is neither on a CPU nor waiting for one."""
    return _read(f"/proc/{pid}/task/{tid}/syscall", is_short=True) not in (b"", b"running\n")


def schedule(pid: int, tid: int) -> Schedule | None:
    """Returns a thread's nanoseconds on a CPU and in the queue for one, and its turns on one.

    They change whenever the thread gets or leaves a CPU. None on a kernel that doesn't count them.
    """
    counts = tuple(map(int, _read(f"/proc/{pid}/task/{tid}/schedstat", is_short=True).split()))
    return Schedule(*counts[:3]) if counts and counts[0] else None


def coarse_cpu_time_ns(pid: int, tid: int) -> int:
    """Returns a thread's CPU time in nanoseconds, as counted in clock ticks."""
    return sum(map(int, _stat(f"/proc/{pid}/task/{tid}")[11:13])) * _TICK_NS


def exec_start_ns(folder: str) -> int:
    """Returns when a thread was last on a CPU, by that CPU's own clock, or 0 if the kernel doesn't say."""
    found = _EXEC_START.search(_read(f"{folder}/sched", is_short=True))
    return int(found[1] + found[2]) if found else 0


def last_cpu(folder: str) -> int | None:
    fields = _stat(folder)
    return int(fields[36]) if fields else None


def is_forked(pid: int) -> bool:
    """Whether the process was made by fork, and has not called exec."""
    fields = _stat(f"/proc/{pid}")
    return bool(fields and int(fields[6]) & _PF_FORKNOEXEC)


def parent(pid: int) -> int | None:
    fields = _stat(f"/proc/{pid}")
    return int(fields[1]) if fields else None


def start_ticks(pid: int) -> int | None:
    """Returns when the process started, which tells it from a later one with the same PID."""
    fields = _stat(f"/proc/{pid}")
    return int(fields[19]) if fields else None


def is_running(pid: int) -> bool:
    """Whether the process has a living thread. A zombie has none, unless only its main thread ended."""
    fields = _stat(f"/proc/{pid}")
    return bool(fields) and _has_living_thread(fields)


def is_ending(pid: int) -> bool:
    """Whether the process has ended, or has given up its memory on the way to that."""
    fields = _stat(f"/proc/{pid}")
    return not is_running(pid) or not fields or (int(fields[6]) & _PF_EXITING != 0 and int(fields[17]) <= 1)


def _has_living_thread(stat: list[bytes]) -> bool:
    return stat[0] not in (b"Z", b"X") or int(stat[17]) > 1


def zombie_exit(pid: int) -> int | None:
    """Returns the status, or minus the signal, of a process that has ended and has not been reaped."""
    fields = _stat(f"/proc/{pid}")
    if len(fields) < 50 or fields[0] != b"Z" or int(fields[17]) > 1:
        return None
    return os.waitstatus_to_exitcode(int(fields[49]))


def is_named_python(pid: int) -> bool:
    """Whether the process's program is called like a Python, which anyone may read."""
    return bool(_PYTHON.fullmatch(process_name(pid).partition(" ")[0]))


def outlives_main_thread(pid: int) -> bool:
    fields = _stat(f"/proc/{pid}")
    return bool(fields) and fields[0] == b"Z" and int(fields[17]) > 1


def ignores_signal(pid: int, number: int) -> bool:
    return bool(_signal_mask(pid, b"SigIgn") >> (number - 1) & 1)


def caught_signals(pid: int) -> int:
    return _signal_mask(pid, b"SigCgt")


def pending_signals(pid: int) -> int:
    return _signal_mask(pid, b"ShdPnd")


def seccomp_filters(pid: int) -> int:
    """Returns how many seccomp filters the process has, or 0 if the kernel doesn't say."""
    found = re.search(rb"^Seccomp_filters:\s*(\d+)", _read(f"/proc/{pid}/status"), re.M)
    return int(found[1]) if found else 0


def auxiliary_vector(pid: int) -> list[int]:
    """Returns the words that the kernel gave the program at its start, or none if we may not read them."""
    data = _read(f"/proc/{pid}/auxv", is_short=True)
    return memoryview(data[: len(data) // 8 * 8]).cast("Q").tolist()


def has_variable(pid: int, assignment: str) -> bool:
    """Returns whether the process was started with this NAME=VALUE."""
    return os.fsencode(assignment) in _read(f"/proc/{pid}/environ").split(b"\0")


def _signal_mask(pid: int, name: bytes) -> int:
    mask = re.search(rb"^%b:\s*(\w+)" % name, _read(f"/proc/{pid}/status"), re.M)
    return int(mask[1], 16) if mask else 0


def terminal(pid: int) -> int:
    """Returns the device number of the process's controlling terminal, or 0."""
    fields = _stat(f"/proc/{pid}")
    return int(fields[4]) if fields else 0


def own_first_environment() -> dict[str, str]:
    """Returns gilscope's environment as it was given, before Python or any library changed it."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, equals, value in (e.partition("=") for e in entries) if name and equals}


def pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit())  # noqa: PTH208


def relations(pid: int) -> Relations | None:
    if not (fields := _stat(f"/proc/{pid}")):
        return None
    return Relations(
        parent=int(fields[1]),
        session=int(fields[3]),
        start_ticks=int(fields[19]),
        ended=not _has_living_thread(fields),
    )


def descendants(pid: int) -> list[int]:
    """Returns the children, their children and so on, parents first, without the caller's process."""
    # /proc/PID/task/TID/children is optional in a kernel, and unreliable while the children run.
    children = defaultdict(list)
    for other in pids():
        if other != os.getpid():
            children[parent(other)].append(other)
    found = [pid]
    for process in found:
        found += children.pop(process, [])
    return found[1:]


def check_own_namespace() -> None:
    """Checks that /proc shows our own PID namespace, since the probes report ids of that namespace."""
    own = Path("/proc/self")
    if not own.exists() or own.resolve().name != str(os.getpid()):
        raise HostError(
            "/proc is not that of gilscope's PID namespace.",
            "Mount it: mount -t proc proc /proc (or give unshare --mount-proc).",
        )


def check_readable(pid: int) -> int:
    """Returns the PID of the process that `pid` is, or is a thread of. Raises if it may not be read."""
    found = task(pid, pid) if pid > 0 else None
    if found is None:
        raise TargetError(f"There is no process {pid}.", "Look for its PID with: pgrep -af python")
    try:
        Path(f"/proc/{pid}/mem").open("rb").close()
    except PermissionError:
        raise TargetError(
            f"You have no permission to read process {pid}. {yama.restriction()}".strip(),
            "Run gilscope with sudo. Without root, or in a container, it needs CAP_SYS_PTRACE and "
            "CAP_DAC_READ_SEARCH.",
        ) from None
    except OSError:
        pass  # a zombie or a kernel thread has no memory, and so no Python
    return found.pid


def process_name(pid: int) -> str:
    """Returns the program, with a Python's script or module. Other arguments may be secrets."""
    words = _read(f"/proc/{pid}/cmdline").decode(errors="replace").rstrip("\0").split("\0")
    name = python_name(words) or _read(f"/proc/{pid}/comm").removesuffix(b"\n").decode(errors="replace")
    return name or _program(words)


def python_name(words: list[str]) -> str:
    """Returns the program and the script or module of a command line, or "" if it is no Python's."""
    return f"{_program(words)} {_script(words[1:])}".strip() if _PYTHON.fullmatch(_program(words)) else ""


def _program(words: list[str]) -> str:
    # A program that sets its title may put the whole command line into the first word.
    return "".join(words[:1]).partition(" ")[0].rpartition("/")[2]


def _script(arguments: list[str]) -> str:
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return word.rpartition("/")[2]
        if word == "-":
            break
        if word == "--check-hash-based-pycs":
            next(words, "")
        elif option := re.fullmatch(r"-[A-Za-z]*?([cmWX])(.*)", word, re.S):
            value = option[2] or next(words, "")
            if option[1] in "cm":
                return "-c" if option[1] == "c" else f"-m {value}"
    return ""


def rank(pid: int) -> int | None:
    """Returns the process's rank in a distributed job. Nothing else is ever kept of its environment."""
    environment = b"\0" + _read(f"/proc/{pid}/environ")
    for name in RANK_VARIABLES:
        if match := re.search(rb"\0" + name + rb"=(\d{1,9})(?=\0|\Z)", environment):
            return int(match[1])
    return None


def new_header(
    level: Level | None, *, max_overhead: float = 0.0, throws: bool = False, engine: str = ""
) -> Header:
    """Returns the Header of a trace that starts now, on this host."""
    return Header(
        host=platform.node(),
        start=time.monotonic_ns(),
        wall_start=time.time_ns(),
        level=level,
        max_overhead=max_overhead,
        throws=throws,
        engine=engine,
        kernel=platform.release(),
        machine=platform.machine(),
        version=metadata.version("gilscope"),
    )
