"""A process's mappings and files, as it sees them. Its root stays within reach after it has died."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...base.errors import TargetError
from ...base.linux import O_PATH
from ..binary.files import Descriptor, open_regular
from .procfs import task_folders
from .root import Root, link_target
from .space import Mapping


class ProcessFiles:
    """Reads one process's mappings. It keeps its /proc folder open, so a reused PID can't mislead it."""

    def __init__(self, pid: int, root: Root | None = None) -> None:
        self.pid = pid
        # With no relative to go by, a process that is already dead most likely shared our root.
        self.root = root or Root.own()
        self._process = Descriptor(-1)
        with suppress(FileNotFoundError, ProcessLookupError):
            self._process = Descriptor(os.open(f"/proc/{pid}", O_PATH))
        self._task = self._process
        self.look_again()

    def look_again(self) -> None:
        """Follows a chdir, a chroot, or the exit of the main thread."""
        for task in task_folders(self.pid):
            with suppress(OSError):
                folder = Descriptor(os.open(task, O_PATH))
                os.stat(f"task/{task.name}", dir_fd=self._process.fd)  # still our process's thread
                root = Descriptor(os.open("root", O_PATH, dir_fd=folder.fd))
                mounts = Descriptor(os.open("ns/mnt", os.O_RDONLY, dir_fd=folder.fd))
                prefix = link_target("root", folder.fd).rstrip("/")
                self.root = self.root.moved_to(root, prefix, link_target("cwd", folder.fd), mounts)
                self._task = self._process if task.name == str(self.pid) else folder
                return

    def forget_process(self) -> None:
        """Closes the folders in /proc, once the process has ended. Its root stays."""
        self._process = self._task = Descriptor(-1)

    def code_mappings(self) -> tuple[list[Mapping], bool]:
        """Returns the executable mappings of files and the vDSO, and whether the list is complete.

        It is not if the process ended while they were read.
        """
        try:
            with os.fdopen(os.open("maps", os.O_RDONLY, dir_fd=self._task.fd), "rb") as file:
                text = file.read()
                file.seek(0)
                whole = bool(file.read(1))
        except PermissionError:
            raise TargetError(f"Not allowed to read process {self.pid}.", "Run gilscope with sudo.") from None
        except OSError:
            return [], False
        mappings = []
        for line in text.split(b"\n"):
            fields = line.split(None, 5)
            if len(fields) == 6 and b"x" in fields[1] and fields[5].startswith((b"/", b"[vdso]")):
                start, end = (int(edge, 16) for edge in fields[0].split(b"-"))
                path = self.root.inside(os.fsdecode(fields[5]).removesuffix(" (deleted)"))
                mappings.append(Mapping(start, end, int(fields[2], 16), int(fields[4]), path))
        return mappings, whole

    def paths_if_32_bit(self) -> list[str]:
        """Returns the paths of all the mapped files if the program is a 32-bit one, and else none."""
        try:
            with Path(f"/proc/{self.pid}/exe").open("rb") as program:
                is_32_bit = program.read(5) == b"\x7fELF\x01"
            maps = Path(f"/proc/{self.pid}/maps").read_bytes() if is_32_bit else b""
        except OSError:
            return []
        return re.findall(r" (/.*)", os.fsdecode(maps))

    def open_mapped(self, start: int, end: int) -> int:
        """Opens the very file that is mapped there, even if it was deleted. It takes CAP_SYS_ADMIN."""
        return open_regular(f"map_files/{start:x}-{end:x}", self._task.fd)

    def open_mapping(self, mapping: Mapping) -> int:
        """Opens the file behind a mapping, by whichever way is allowed, or raises OSError."""
        with suppress(OSError):
            return self.open_mapped(mapping.start, mapping.end)
        # Only the inode is compared: overlayfs and btrfs give stat another device than they give /proc.
        for opener in (partial(self.root.open, mapping.path), partial(open_regular, "exe", self._task.fd)):
            with suppress(OSError):
                fd = opener()
                if os.fstat(fd).st_ino == mapping.inode:
                    return fd
                os.close(fd)
        raise FileNotFoundError(mapping.path)
