"""What a function's machine code refers to: other code, data, and the thread pointer.

Stripped binaries keep some facts nowhere else. All addresses are the ELF file's.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import capstone

from .cpu import ARM64
from .elf import Binary

_MAX_FUNCTION_BYTES = 1 << 18  # the eval loop is below 100 KB
_NUMBER = r"(0x[0-9a-f]+|\d+)"
_JUMP = re.compile(r"(bnd )?j[a-z]+|b(\.[a-z]+)?|[ct]bn?z")
_TARGET = re.compile(rf"(?:^|#){_NUMBER}$")
_RIP_RELATIVE = re.compile(rf"\[rip ([+-]) {_NUMBER}\]")
_IMMEDIATE = re.compile(rf", #?{_NUMBER}$")
_FS_RELATIVE = re.compile(r"fs:\[(0x[0-9a-f]+)\]")
_FROM_RESULT = re.compile(rf"rax, qword ptr \[rax(?: \+ {_NUMBER})?\]")
_FROM_DESCRIPTOR = re.compile(
    rf"rax, qword ptr (?:fs:\[rax|\[\w+ \+ rax|\[rax)(?: \+ r\w+)?(?: \+ {_NUMBER})?\]"
)
_ARM_OFFSET = re.compile(rf"#{_NUMBER}(, lsl #12)?")


@functools.cache
def _disassembler(arm64: bool) -> capstone.Cs:
    if arm64:
        return capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    return capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)


def _instructions(binary: Binary, address: int) -> Iterator[tuple[int, str, str]]:
    """Yields the end, mnemonic and operands of each instruction of the function at this address."""
    function = binary.function_at(address)
    if function is None:
        return
    code = binary.read(function.start, min(len(function), _MAX_FUNCTION_BYTES))
    disassembler = _disassembler(binary.headers.cpu is ARM64)
    for start, size, mnemonic, operands in disassembler.disasm_lite(code, function.start):
        yield start + size, mnemonic, operands


def jumps_out(binary: Binary, address: int) -> set[int]:
    """Returns where a function jumps to outside itself: by tail calls, and between hot and cold parts."""
    function = binary.function_at(address) or range(0)
    targets = {
        int(match[1], 0)
        for _, mnemonic, operands in _instructions(binary, address)
        if _JUMP.fullmatch(mnemonic) and (match := _TARGET.search(operands))
    }
    return {target for target in targets if target not in function}


def calls_out(binary: Binary, address: int) -> set[int]:
    """Returns the functions that a function calls directly."""
    calls = (
        operands for _, mnemonic, operands in _instructions(binary, address) if mnemonic in ("call", "bl")
    )
    return {int(match[1], 0) for operands in calls if (match := _TARGET.search(operands))}


def data_addresses(binary: Binary, address: int) -> Iterator[int]:
    """Yields the constants that a function loads, among which are its string literals' addresses."""
    pages: dict[str, int] = {}
    for end, mnemonic, operands in _instructions(binary, address):
        if match := _RIP_RELATIVE.search(operands):
            yield end + int(match[1] + match[2], 0)
        elif match := _IMMEDIATE.search(operands):
            registers = operands.split(", ")
            if mnemonic == "adrp":
                pages[registers[0]] = int(match[1], 0)
            else:
                yield pages.get(registers[1], 0) + int(match[1], 0)


def thread_pointer_offset(binary: Binary, address: int) -> int | None:
    """Returns the distance from the thread pointer of the word or address that a function returns.

    None for a function that does more, such as one that asks the loader for its TLS.
    """
    offset = None
    for _, mnemonic, operands in _instructions(binary, address):
        if mnemonic in ("call", "bl", "blr", "adrp"):
            return None
        if match := _FS_RELATIVE.search(operands):
            return int.from_bytes(int(match[1], 16).to_bytes(8, "little"), "little", signed=True)
        if mnemonic == "mrs":
            offset = 0
        elif offset is not None and mnemonic in ("add", "sub", "ldr") and "sp" not in operands:
            match = _ARM_OFFSET.search(operands)
            step = int(match[1], 0) << (12 if match[2] else 0) if match else 0
            offset += -step if mnemonic == "sub" else step
    return offset


def dynamic_thread_local(binary: Binary, address: int) -> tuple[int, int] | None:
    """Reads an x86-64 function that only returns a library's thread-local word. None for any other.

    Returns the tls_index that it passes to __tls_get_addr, and the word's distance from the result.
    """
    index, called = None, False
    for end, mnemonic, operands in _instructions(binary, address):
        if mnemonic == "lea" and operands.startswith("rdi") and (match := _RIP_RELATIVE.search(operands)):
            index = end + int(match[1] + match[2], 0)
        elif mnemonic == "call":
            called = True
        elif index and called and mnemonic == "mov" and (match := _FROM_RESULT.fullmatch(operands)):
            return index, int(match[1] or "0", 0)
    return None


def described_thread_local(binary: Binary, address: int) -> tuple[int, int] | None:
    """Reads an x86-64 function that returns a thread-local word through a TLS descriptor. None for any other.

    Returns the descriptor's address, and the word's distance from the place that it describes.
    """
    descriptor, called = None, False
    for end, mnemonic, operands in _instructions(binary, address):
        if mnemonic == "lea" and operands.startswith("rax") and (match := _RIP_RELATIVE.search(operands)):
            descriptor = end + int(match[1] + match[2], 0)
        elif mnemonic == "call":
            called = operands == "qword ptr [rax]"
        elif descriptor and called and (match := _FROM_DESCRIPTOR.fullmatch(operands)):
            return descriptor, int(match[1] or "0", 0)
    return None
