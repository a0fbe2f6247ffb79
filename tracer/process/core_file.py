"""Reads a core file, from the kernel or from gcore: its threads' registers, its mappings and its memory."""

from __future__ import annotations

import os
import shlex
import struct
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from ...base.errors import TargetError
from ..binary.cpu import ARM64, CPU
from ..binary.files import File, open_regular
from .space import Mapping

_STATUS = struct.Struct("<12xh18xi76x")  # of struct elf_prstatus: pr_cursig and pr_pid. The registers follow.
_SENDER = struct.Struct("<16xi")  # si_pid, in a siginfo_t
_X86_FS_BASE = struct.Struct("<168xQ")
_NT_ARM_TLS = 0x401
_MACHINE = "EM_AARCH64" if CPU is ARM64 else "EM_X86_64"
_PF_FORKNOEXEC = 0x40
_MAKE_ONE = "Make one with: gcore PID. From systemd, get one with: coredumpctl dump -o FILE"
_GET_WHOLE = (
    "Copy it again. If it was written short, raise `ulimit -c` and systemd-coredump's size limits, "
    "or free some disk space."
)


@dataclass(slots=True)
class CoreThread:
    tid: int  # as whoever wrote the core saw it
    registers: bytes  # it begins with a struct pt_regs
    pointer: int  # the thread pointer


class _Piece(NamedTuple):
    """A mapping, of which the first `stored` bytes are in the file at `offset`."""

    start: int
    end: int
    stored: int
    offset: int


class CoreFile:
    """An open core file. Making one raises TargetError unless it is whole, and from this sort of CPU."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.threads: list[CoreThread] = []  # the first is the one that got the signal
        self.mappings: list[Mapping] = []  # of files
        self.auxiliary: dict[int, int] = {}  # what the kernel told the program at its start
        self.pid = self.signal = self.sender = 0
        self.name, self.command = "", ""
        self.is_forked = False
        try:
            self._file = File(open_regular(path))
            with os.fdopen(self._file.fd, "rb", closefd=False) as stream:
                self._read(stream)
        except OSError as error:
            raise TargetError(f"Can't read {path}: {error.strerror}.", "Check the path.") from None
        except (ELFError, ConstructError, struct.error, ValueError, OverflowError, MemoryError):
            raise TargetError(f"{path} is damaged or cut short.", _GET_WHOLE) from None
        if not self.threads or not self.mappings:
            raise TargetError(f"{path} lists no threads or no files, so it can't be read.", _MAKE_ONE)
        self.written_at = os.fstat(self._file.fd).st_mtime_ns
        self._starts = [piece.start for piece in self._pieces]

    def _read(self, stream: BinaryIO) -> None:
        if stream.read(4) != b"\x7fELF":
            raise TargetError(
                f"{self.path} is not a core file.", f"If it is compressed, unpack it. {_MAKE_ONE}"
            )
        elf = ELFFile(stream)
        if elf["e_type"] != "ET_CORE":
            remedy = f"Give the core to --core, and add: --executable {shlex.quote(self.path)}"
            raise TargetError(f"{self.path} is a program or a library, and not a core file.", remedy)
        if elf["e_machine"] != _MACHINE:
            raise TargetError(f"{self.path} is not from an {CPU.name} CPU.", "Read it on one like its own.")
        segments = list(elf.iter_segments())
        needed = max((each["p_offset"] + each["p_filesz"] for each in segments), default=0)
        if needed > self._file.size:
            cause = f"{self.path} is cut short: it has {self._file.size:,} of its {needed:,} bytes."
            raise TargetError(cause, _GET_WHOLE)
        self._pieces = sorted(
            _Piece(each["p_vaddr"], each["p_vaddr"] + each["p_memsz"], each["p_filesz"], each["p_offset"])
            for each in segments
            if each["p_type"] == "PT_LOAD"
        )
        for segment in segments:
            for note in segment.iter_notes() if hasattr(segment, "iter_notes") else ():
                self._read_note(note["n_type"], note["n_desc"], note["n_descdata"])

    def _read_note(self, type: str | int, parsed: Any, raw: bytes) -> None:
        if type == "NT_PRSTATUS":
            signal, tid = _STATUS.unpack_from(raw)
            registers = raw[_STATUS.size :]
            struct.unpack_from(f"{len(CPU.pt_regs)}Q", registers)
            pointer = 0 if CPU is ARM64 else _X86_FS_BASE.unpack_from(registers)[0]
            self.threads.append(CoreThread(tid, registers, pointer))
            self.signal = self.signal or signal
        elif type == _NT_ARM_TLS and self.threads:
            self.threads[-1].pointer = int.from_bytes(raw[:8], "little")
        elif type == "NT_SIGINFO":
            self.sender = self.sender or _SENDER.unpack_from(raw)[0]
        elif type == "NT_AUXV":
            self.auxiliary = dict(struct.iter_unpack("<QQ", raw))
        elif type == "NT_PRPSINFO":
            self.pid, self.is_forked = parsed["pr_pid"], bool(parsed["pr_flag"] & _PF_FORKNOEXEC)
            self.name, self.command = (
                parsed[field].partition(b"\0")[0].decode(errors="replace")
                for field in ("pr_fname", "pr_psargs")
            )
        elif type == "NT_FILE":
            for entry, name in zip(parsed["Elf_Nt_File_Entry"], parsed["filename"], strict=True):
                path, offset = os.fsdecode(name).removesuffix(" (deleted)"), entry["page_offset"]
                self.mappings.append(
                    Mapping(entry["vm_start"], entry["vm_end"], offset * parsed["page_size"], 0, path)
                )
            self.mappings.sort()

    def mapping_ends(self) -> list[int]:
        return [piece.end for piece in self._pieces]

    def stored(self, address: int, size: int) -> bytes:
        """Returns what the file has of these bytes, up to the end of one mapping. It may be nothing."""
        index = bisect_right(self._starts, address) - 1
        if index < 0 or (at := address - self._starts[index]) >= self._pieces[index].stored:
            return b""
        piece = self._pieces[index]
        return os.pread(self._file.fd, min(size, piece.stored - at), piece.offset + at)
