"""Tells from samples of a running thread's registers whether it spins, which is to wait on the CPU."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache

from ..binary.cpu import CPU
from ..binary.disassembly import JUMPS, Disassembly
from ..binary.elf import Binary
from ..binary.instruction import Instruction
from ..process.glibc import LIBRARIES
from ..process.space import AddressSpace

SAMPLES = 4  # so many are needed, of which one may be elsewhere, as in the outer loop of a back-off
_MAX_LOOP_BYTES = 128
_PAUSES = ("pause", "yield", "isb", "wfe")
# Instructions that load, compare, swap and branch, on either CPU. None of them counts or computes.
_ONLY_TESTS = re.compile(
    r"(?:lock )?(?:mov(?:[sz]x|sxd|abs)?|cmp\w*|test|xchg|and|xor|set\w+|j\w+|nop|bts?)"
    r"|ld\w+|stl?xr\w*|cas\w*|swp\w*|[ct]bn?z|tst|b(?:\.\w+)?|dmb"
)
_VECTOR_REGISTER = re.compile(r"\b(?:[xyz]mm|[vqds])\d")


class _Loop(Enum):
    PAUSES = auto()  # it tells the CPU or the scheduler that it waits
    TESTS = auto()  # it only reads memory and compares


def may_spin(registers: Mapping[int, int], space: AddressSpace) -> bool:
    """Whether one sample lies in a loop that could be a spin."""
    return _loop_of(registers, space) is not None


def is_spin(samples: Sequence[Mapping[int, int]], space: AddressSpace) -> bool:
    """Whether these samples, between which the thread used a CPU, show that it spins."""
    if len(samples) < SAMPLES:
        return False
    loops = [_loop_of(sample, space) for sample in samples]
    if loops.count(_Loop.PAUSES) >= len(samples) - 1:
        return True
    # A register that is loaded and then swapped has two values. One that follows pointers has many.
    values = (len({sample.get(number) for sample in samples}) for number in samples[0] if number != CPU.pc)
    return set(loops) == {_Loop.TESTS} and max(values) <= 2


def loop_start(pc: int, space: AddressSpace) -> int:
    """Returns one address for a whole spin loop, so that its thread has the same stack in each snapshot."""
    if (module := space.module_at(pc)) is None:
        return pc
    binary, address = module.binary, pc - module.bias
    if (start := _yield_around(binary, address)) is None:
        start = next((instruction.address for instruction in _small_loop(binary, address)), address)
    return module.bias + start


def _yield_around(binary: Binary, address: int) -> int | None:
    """Returns where libc's sched_yield starts, if this address is in it."""
    start = binary.exported("sched_yield") if binary.soname in LIBRARIES else None
    return start if start is not None and start in (binary.function_at(address) or ()) else None


def _loop_of(registers: Mapping[int, int], space: AddressSpace) -> _Loop | None:
    module = space.module_at(pc := registers[CPU.pc])
    return _loop_at(module.binary, pc - module.bias) if module else None


@lru_cache(maxsize=4096)
def _loop_at(binary: Binary, address: int) -> _Loop | None:
    if _yield_around(binary, address) is not None:
        return _Loop.PAUSES
    body = _small_loop(binary, address)
    if any(instruction.mnemonic in _PAUSES for instruction in body):
        return _Loop.PAUSES
    only_tests = all(
        _ONLY_TESTS.fullmatch(each.mnemonic) and not _VECTOR_REGISTER.search(each.operands) for each in body
    )
    return _Loop.TESTS if body and only_tests else None


def _small_loop(binary: Binary, address: int) -> list[Instruction]:
    """Returns the instructions of the innermost loop around an address, or none if that is not small."""
    decode, function = Disassembly(binary).cpu.decode, binary.function_at(address)
    size = min(_MAX_LOOP_BYTES, function.stop - address) if function else _MAX_LOOP_BYTES
    for jump in decode(binary.read(address, size), address):
        if jump.flow in JUMPS and jump.target and jump.end - _MAX_LOOP_BYTES <= jump.target <= address:
            return decode(binary.read(jump.target, jump.end - jump.target), jump.target)
    return []
