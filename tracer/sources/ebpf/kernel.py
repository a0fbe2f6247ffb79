"""Holds the loaded probes: their maps and rings, and the attachments that are not per process."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from ....base.errors import HostError
from ...binary.cpu import CPU
from .. import abi
from ..sizes import RINGS, SIZES
from . import engines, host, syscalls
from .btf import forget_kernel_types, kernel_types
from .engines.base import EXECS_BYTES, PROGRAMS, TRACEPOINTS
from .interrupts import interrupt_settings
from .ring import BpfRing
from .syscalls import Map

_OFFSETS = {
    "task_thread_pointer": "task_struct.thread." + ("fsbase" if CPU.name == "x86_64" else "uw.tp_value"),
    "task_group_leader": "task_struct.group_leader",
    "task_thread_pid": "task_struct.thread_pid",
    "task_signal": "task_struct.signal",
    "task_exit_code": "task_struct.exit_code",
    "task_mm": "task_struct.mm",
    "task_state": "task_struct.__state",
    "task_flags": "task_struct.flags",
    "task_tid": "task_struct.pid",
    "task_files": "task_struct.files",
    "files_table": "files_struct.fdt",
    "table_size": "fdtable.max_fds",
    "table_files": "fdtable.fd",
    "file_inode": "file.f_inode",
    "file_private": "file.private_data",
    "inode_mode": "inode.i_mode",
    "socket_sock": "socket.sk",
    "sock_state": "sock_common.skc_state",
    "signal_live": "signal_struct.live",
    "signal_group_exit_code": "signal_struct.group_exit_code",
    "pid_level": "pid.level",
    "pid_numbers": "pid.numbers",
}


class Kernel(ExitStack):
    """Owns the programs and maps in the kernel. Each is a file descriptor, so none outlives gilscope."""

    def __init__(
        self, engine: str, sizes: Mapping[str, int] = SIZES, programs: Collection[str] = tuple(PROGRAMS)
    ) -> None:
        super().__init__()
        host.check_host()
        self.multi = "on_uprobe" in programs and syscalls.has_uprobe_multi()
        self._sizes = sizes
        with ThreadPoolExecutor(1, "btf") as reader:  # while the verifier works, without the GIL
            offsets = reader.submit(_read_offsets)
            self._loaded = engines.load(engine, sizes, multi=self.multi, programs=programs)
        forget_kernel_types()
        self.callback(self._loaded.close)
        self.engine = self._loaded.engine
        self.programs = self._loaded.programs
        self.execs = self._loaded.maps["execs"], EXECS_BYTES
        self.processes = self._map("processes", "process")
        self.targets = self._map("targets", "target")
        self.threads = self._map("threads", "thread")
        self._locks = self._map("locks", "lock")
        self.losses = self._map("losses", "loss")
        self._settings_map = self._map("settings", "settings")
        try:
            self._configure(offsets.result())
        except BaseException:
            self.close()
            raise

    def _map(self, name: str, value: str) -> Map:
        return Map(self._loaded.maps[name], abi.struct(value))

    def _configure(self, offsets: Mapping[str, int]) -> None:
        self._settings_map.put(0, self._settings_map.value(**offsets, clock_offset=host.clock_offset_ns()))
        syscalls.run_once(self.programs["locate_recorder"])
        self._settings = self._settings_map.get(0)

    def ring(self, name: str) -> BpfRing:
        ring = BpfRing(self._loaded.maps[name], self._sizes[name])
        self.callback(ring.close)
        return ring

    def attach_tracepoints(self, names: Collection[str] = TRACEPOINTS) -> list[int]:
        """Attaches the programs of these tracepoints, and returns links for the caller to close."""
        return [syscalls.attach_tracepoint(self.programs[f"on_{name}"], name) for name in names]

    def lock(self, image: int, address: int) -> Any:
        """Returns the `struct lock` of the lock at this address, or None."""
        return self._locks.get(abi.struct("lock_key")(address, image))

    def forget_site(self, site: int) -> None:
        """Makes the probes send this site's stack again."""
        self._map("seen", "seen").delete(ctypes.c_uint64(site))

    def acknowledge(self, cause: int, count: int) -> None:
        self._settings.acknowledged[cause] = count
        self._settings_map.put(0, self._settings)

    def registers(self, pid: int) -> dict[int, bytes]:
        """Returns the pt_regs with which each thread last entered the kernel, by tid."""
        self._settings.iterated_pid = pid
        self._settings_map.put(0, self._settings)
        record = abi.struct("task_registers")
        data = syscalls.read_iterator(self.programs["bpf_iter__task"])
        tasks = (record * (len(data) // ctypes.sizeof(record))).from_buffer_copy(data)
        return {task.tid: bytes(task.registers) for task in tasks}


def _read_offsets() -> dict[str, int]:
    btf = kernel_types()
    try:
        return {field: btf.offset(path) for field, path in _OFFSETS.items()} | interrupt_settings(btf)
    except KeyError as missing:
        raise HostError(f"This kernel has no {missing.args[0]}.", "Please report it to us.") from None


def register_reader() -> Kernel | None:
    """Loads only what `Kernel.registers` needs, which is quick. Returns None where eBPF is not allowed."""
    sizes = {name: 1 << 16 if name in RINGS else 1 for name in SIZES}
    try:
        return Kernel("builtin", sizes, ("locate_recorder", "bpf_iter__task"))
    except (HostError, OSError):
        return None
