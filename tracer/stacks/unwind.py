"""Unwinds a copy of a stack by .eh_frame. Where a step is in doubt, the stack is cut and not guessed."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from time import thread_time
from typing import NamedTuple

from ..binary.cfi import Cfa, Recovery, RegisterRule, row_at
from ..binary.cpu import CPU, Cpu
from ..binary.dwarf_expression import evaluate
from ..binary.elf import BadBinary, Binary
from ..binary.frame_size import frame_depth
from ..binary.references import jumps_out
from ..process.space import AddressSpace, Module

MAX_FRAMES = 4096
PRELOAD_SONAME = "libgilscope.so"
_MAX_CPU_S = 2.0  # of CPU time on one stack, which only hostile CFI comes near
_ENTRY_CODE_BYTES = 128  # the loader's _start and _dl_start_user, which have no CFI, take about 75
_word = struct.Struct("<Q").unpack_from


@dataclass(slots=True)
class NativeFrame:
    pc: int
    sp: int
    cfa: int  # its caller's sp. In the last frame of a cut stack, it may be just `sp`.
    module: Module | None
    function: range | None  # in the binary's own addresses
    cleanup: bool  # its FDE has a personality routine
    address: int  # in the binary's own addresses, and within the call if `pc` is a return address
    is_signal: bool = False  # it is the trampoline that a signal's handler returns to


class UnwindInput(NamedTuple):
    """A register's value that an unwinding depended on."""

    register: int
    slot: int | None  # the offset in the stack from which it was restored; None if it was given
    on_stack: bool  # it is an address in the stack, and not a return address


@dataclass(frozen=True, slots=True)
class _FrameRule:
    """Recovery to leave a frame at one address."""

    function: range | None
    cleanup: bool
    signal: bool
    outermost: bool
    cfa: Cfa
    return_register: int
    saved: tuple[tuple[int, int], ...]  # registers at offsets from the CFA, as nearly all are
    others: tuple[tuple[int, RegisterRule], ...]


@lru_cache(maxsize=16384)
def _rule(binary: Binary, address: int, returned: bool) -> _FrameRule | None:
    """Returns how to leave a frame at this address, or None if the binary doesn't say.

    `returned` means that the address is one before a return address, which may lie in the next function.
    """
    cpu = binary.headers.cpu
    if cpu.sigreturn and binary.read(address + returned, len(cpu.sigreturn[0])) == cpu.sigreturn[0]:
        saved = tuple((n, cpu.sigreturn[1] + 8 * i) for i, n in enumerate(cpu.pt_regs) if n is not None)
        return _FrameRule(None, False, True, False, Cfa(cpu.sp, 0), cpu.pc, saved, ())
    fde = binary.frames.find(address)
    if fde is None:
        at_entry = binary.headers.entry and 0 <= address - binary.headers.entry < _ENTRY_CODE_BYTES
        is_loader = at_entry and binary.exported("_rtld_global") is not None
        return _FrameRule(None, False, False, True, Cfa(cpu.sp, 0), cpu.pc, (), ()) if is_loader else None
    cie = fde.cie
    try:
        cfa, places = row_at(fde, address, cpu)
    except BadBinary:
        cfa, places = Cfa(-1, 0), {}
    outermost = places.get(cie.return_register) == RegisterRule(Recovery.UNDEFINED)
    if cpu.link is None and cie.return_register not in places:
        cfa = Cfa(-1, 0)
    in_stack = Recovery.SAVED, Recovery.SAVED_BELOW
    saved = tuple((n, place.number) for n, place in places.items() if place.how in in_stack and n != cpu.sp)
    others = tuple((n, place) for n, place in places.items() if place.how not in in_stack or n == cpu.sp)
    return _FrameRule(
        fde.function, cie.personality, cie.signal, outermost, cfa, cie.return_register, saved, others
    )


def unwind(
    space: AddressSpace,
    registers: dict[int, int],
    stack_start: int,
    stack: bytes,
    time: int | None = None,
    cpu: Cpu = CPU,
) -> tuple[list[NativeFrame], bool]:
    """Returns the frames, innermost first, and whether outer ones are missing. It needs only sp and pc."""
    frames: list[NativeFrame] = []
    if cpu.pc not in registers or cpu.sp not in registers:
        return frames, True
    registers = dict(registers)
    pc, sp = registers[cpu.pc], registers[cpu.sp]
    last_word = len(stack) - 8
    returned = False
    deadline = thread_time() + _MAX_CPU_S

    def word_at(address: int) -> int:
        if not 0 <= address - stack_start <= last_word:
            raise KeyError(address)
        return int(_word(stack, address - stack_start)[0])

    for count in range(MAX_FRAMES):
        module = space.module_at(pc - returned, time)
        address = pc - returned - (module.bias if module else 0)
        rule = _rule(module.binary, address, returned) if module else None
        if (
            module is None
            and returned
            and _is_eval_loop(frames[-1])
            and 0 <= sp - stack_start <= last_word - 8
        ):
            # `-X perf` calls it from a trampoline without CFI, which pushes a word or the frame pointer.
            if registers.get(cpu.fp) == sp:
                registers[cpu.fp] = word_at(sp)
            pc = registers[cpu.pc] = word_at(sp + 8) & cpu.code_mask
            sp = registers[cpu.sp] = sp + 16
            if space.module_at(pc - 1, time) is not frames[-1].module:
                break
            continue
        if module is None or rule is None:
            if count and module and not _is_code(module.binary, address):
                break  # the step that led here was wrong
            frames.append(NativeFrame(pc, sp, sp, module, None, False, address))
            break
        if rule.signal:
            address += returned  # a trampoline is returned to, but made no call
        frame = NativeFrame(pc, sp, sp, module, rule.function, rule.cleanup, address, rule.signal)
        frames.append(frame)
        if rule.outermost:
            return frames, False

        base, offset, expression = rule.cfa
        if expression:
            cfa = evaluate(expression, registers, word_at)
        elif base in registers:
            cfa = registers[base] + offset
        else:
            cfa = _cfa_from_code(module, frame, cpu) if base == cpu.fp else None
        # A signal may have been handled on another stack. Every call takes some of this one.
        if cfa is None or not (rule.signal or cfa >= sp + returned):
            break
        frame.cfa = max(cfa, sp)

        others = (
            [(n, _value(place, cfa, registers, word_at)) for n, place in rule.others] if rule.others else ()
        )
        if not returned:  # the other registers don't outlive a call
            kept = cpu.preserved | {rule.return_register}
            registers = {n: value for n, value in registers.items() if n in kept}
        registers[cpu.sp] = cfa
        for n, offset in rule.saved:
            at = cfa + offset - stack_start
            if 0 <= at <= last_word:
                registers[n] = _word(stack, at)[0]
            else:
                registers.pop(n, None)
        for n, value in others:
            if value is None:
                registers.pop(n, None)
            else:
                registers[n] = value

        if rule.return_register not in registers or cpu.sp not in registers:
            break
        pc = registers[cpu.pc] = registers.pop(rule.return_register) & cpu.code_mask
        sp = registers[cpu.sp]
        returned = not rule.signal
        if not pc and returned:
            # arm64's ABI ends the chain with zeros in both x29 and x30. Elsewhere a zero is damage.
            return frames, cpu.link is None or registers.get(cpu.fp) != 0
        if count % 16 == 15 and thread_time() > deadline:
            break
    return frames, True


def without_wrappers(frames: list[NativeFrame]) -> list[NativeFrame]:
    """Returns the frames without those of gilscope's preloaded library, which are no part of the program."""
    return [frame for frame in frames if not frame.module or frame.module.binary.soname != PRELOAD_SONAME]


def _is_eval_loop(frame: NativeFrame) -> bool:
    return frame.module is not None and frame.function in _eval_loop(frame.module.binary)


@lru_cache(maxsize=64)
def _eval_loop(binary: Binary) -> set[range]:
    """Returns the function that runs Python code, with its cold parts, if the binary has it."""
    entry = binary.exported("_PyEval_EvalFrameDefault")
    return set(filter(None, map(binary.function_at, (entry, *jumps_out(binary, entry))))) if entry else set()


def _is_code(binary: Binary, address: int) -> bool:
    return any(each.executable and 0 <= address - each.address < each.file_size for each in binary.segments)


def unwind_inputs(frames: Sequence[NativeFrame], size: int, cpu: Cpu = CPU) -> list[UnwindInput] | None:
    """Returns all the values that unwinding these frames depended on, besides pc and the code.

    `size` is that of the stack's copy. None if they are not that simple, as past a signal handler.
    """
    found: list[UnwindInput] = []
    slots: dict[int, int] = {}  # by register, the offset in the stack from which it was last restored
    for index, frame in enumerate(frames):
        rule = _rule(frame.module.binary, frame.address, index > 0) if frame.module else None
        if frame.module and frame.address + frame.module.bias != frame.pc - (index > 0):
            return None  # a signal's trampoline
        if rule is None or rule.outermost:
            return found
        if rule.signal or rule.others or rule.cfa.expression:
            return None
        if rule.cfa.register != cpu.sp:
            found.append(UnwindInput(rule.cfa.register, slots.get(rule.cfa.register), on_stack=True))
        slots |= {n: frame.cfa + offset - frames[0].sp for n, offset in rule.saved}
        slot = slots.pop(rule.return_register, None)
        found.append(UnwindInput(rule.return_register, slot, on_stack=False))
        if frame.cfa > frame.sp and slot is not None and slot > size - 8:
            return found  # the copy ends here
    return None


def _value(
    place: RegisterRule, cfa: int, registers: dict[int, int], word_at: Callable[[int], int]
) -> int | None:
    try:
        match place.how:
            case Recovery.SAVED | Recovery.SAVED_BELOW:
                return word_at(cfa + place.number)
            case Recovery.OFFSET:
                return cfa + place.number
            case Recovery.REGISTER:
                return registers[place.number]
            case Recovery.EXPRESSION:
                return evaluate(place.expression, registers, word_at, cfa)
            case Recovery.SAVED_AT_EXPRESSION:
                address = evaluate(place.expression, registers, word_at, cfa)
                return None if address is None else word_at(address)
    except KeyError:
        pass
    return None


def _cfa_from_code(module: Module, frame: NativeFrame, cpu: Cpu) -> int | None:
    if frame.function is None:
        return None
    # A function's cold part has an FDE too, but it is entered with the frame already made.
    entry = _rule(module.binary, frame.function.start, False)
    if entry is None or entry.cfa != Cfa(cpu.sp, 8):
        return None
    depth = frame_depth(module.binary, frame.function, frame.pc - module.bias)
    return None if depth is None else frame.sp + depth
