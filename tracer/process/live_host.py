"""The Host that gilscope runs on, which reads /proc."""

from __future__ import annotations

import ctypes
import os
import re
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress

from ..binary.cpu import CPU
from . import procfs, socket_tables
from .host import DescriptorInfo, FileLock, Host, OpenFile, Relations, SharedMapping, SocketTable, parse_locks

_LIBC = ctypes.CDLL(None)
_AT_FDCWD = -100
_AT_STATX_DONT_SYNC = 0x4000  # use what is cached: a network's or FUSE's server may be the one that hangs
_STATX_TYPE_UID_INO = 0x109
_STATX = struct.Struct("<20xI4xH2xQ216x")  # stx_uid, stx_mode, stx_ino
_SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) ...s (\w+) (\S+) (\d+) *(.*)", re.M)


class LiveHost(Host):
    """The running kernel. It keeps nothing open, and nothing from one call to the next."""

    def pids(self) -> list[int]:
        return procfs.pids()

    def relations(self, pids: Iterable[int]) -> dict[int, Relations]:
        return {pid: found for pid in pids if (found := procfs.relations(pid))}

    def process_name(self, pid: int) -> str:
        return procfs.process_name(pid)

    def namespace_ids(self, pid: int) -> list[tuple[int, int]]:
        lines = re.findall(r"^NS(?:pid|pgid):(.*)", procfs.read_text(f"/proc/{pid}/status"), re.M)
        return [(int(own), int(group)) for own, group in zip(*map(str.split, lines), strict=True)]

    def links(self, pid: int) -> dict[int, str] | None:
        refused = False
        for folder in procfs.task_folders(pid):
            try:
                if found := procfs.readable_descriptors(folder):
                    return found
            except PermissionError:
                refused = True
            if not procfs.outlives_main_thread(pid):
                break
        return None if refused else {}

    def shared_mappings(self, pid: int) -> list[SharedMapping] | None:
        for folder in procfs.task_folders(pid):
            try:
                text = (folder / "maps").read_bytes().decode(errors="replace")
            except PermissionError:
                return None
            except OSError:
                continue
            if text:
                return [
                    SharedMapping(int(start, 16), int(end, 16), int(offset, 16), (device, int(inode)), path)
                    for start, end, offset, device, inode, path in _SHARED_MAPPING.findall(text)
                ]
        return []

    def open_file(self, tid: int, descriptor: int) -> OpenFile | None:
        path, found = f"/proc/{tid}/fd/{descriptor}", ctypes.create_string_buffer(_STATX.size)
        call = ctypes.c_long(CPU.syscalls["statx"])
        if _LIBC.syscall(call, _AT_FDCWD, path.encode(), _AT_STATX_DONT_SYNC, _STATX_TYPE_UID_INO, found):
            return None
        owner, mode, inode = _STATX.unpack(found.raw)
        try:
            link = os.readlink(path)  # noqa: PTH115
            protocol = os.getxattr(path, "system.sockprotoname") if link.startswith("socket:") else b""
        except OSError:
            return None
        name = protocol.rstrip(b"\0").decode()
        return OpenFile(link=link, type=stat.S_IFMT(mode), inode=inode, owner=owner, protocol=name)

    def descriptor_info(self, pid: int, descriptor: int) -> DescriptorInfo:
        text = procfs.read_text(f"/proc/{pid}/fdinfo/{descriptor}")
        if not text and procfs.outlives_main_thread(pid):
            texts = (procfs.read_text(f"/proc/{tid}/fdinfo/{descriptor}") for tid in procfs.thread_ids(pid))
            text = next(filter(None, texts), "")
        return DescriptorInfo(text)

    def kernel_function(self, tid: int) -> str:
        return procfs.read_text(f"/proc/{tid}/wchan")

    def blocked_locks(self) -> list[tuple[FileLock, FileLock]]:
        locks = list(parse_locks(procfs.read_text("/proc/locks")))
        held = {number: lock for number, waits, lock in locks if not waits}
        return [(lock, held[number]) for number, waits, lock in locks if waits and number in held]

    def network(self, tid: int) -> str:
        with suppress(OSError):
            return os.readlink(f"/proc/{tid}/ns/net")  # noqa: PTH115
        return ""

    def unix_sockets(self, tid: int) -> SocketTable:
        is_ours = self.network(tid) == self.network(os.getpid())
        try:
            return socket_tables.unix_sockets(None if is_ours else f"/proc/{tid}/ns/net")
        except OSError:  # the kernel lacks unix_diag, or we may not enter the namespace
            return SocketTable()

    def tcp_sockets(self, tid: int) -> SocketTable:
        texts = (procfs.read_text(f"/proc/{tid}/net/{name}") for name in ("tcp", "tcp6"))
        return socket_tables.tcp_sockets("".join(texts))
