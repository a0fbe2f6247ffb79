"""Call frame information: running an FDE's program to get the rule for leaving a frame at one address.

pyelftools is not used: it parses all of .eh_frame at once, and raises on DW_CFA_GNU_args_size.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from .cpu import Cpu
from .dwarf_cursor import Cursor
from .ehframe import Fde
from .files import BadBinary

_MAX_REMEMBERED_STATES = 64
_MAX_REGISTER = 127


class Recovery(Enum):
    """How the caller's value of a register is recovered."""

    UNDEFINED = auto()
    SAVED = auto()  # at an offset from the CFA
    SAVED_BELOW = auto()  # the same, but put below the stack pointer, in the red zone
    OFFSET = auto()  # it is the CFA plus an offset
    REGISTER = auto()
    SAVED_AT_EXPRESSION = auto()
    EXPRESSION = auto()


class RegisterRule(NamedTuple):
    """A way of recovering one register, with the offset, register or expression that it needs."""

    how: Recovery
    number: int = 0
    expression: bytes = b""


class Cfa(NamedTuple):
    """How to compute the caller's stack pointer: by the expression if any, else as register plus offset."""

    register: int
    offset: int
    expression: bytes = b""


def row_at(fde: Fde, address: int, cpu: Cpu) -> tuple[Cfa, dict[int, RegisterRule]]:
    """Returns the rules for the CFA and for each register. One with no rule has its caller's value."""
    machine = _CfiInterpreter(fde, cpu)
    machine.run(fde.cie.program, address)
    machine.initial = dict(machine.places)
    machine.run(fde.program, address)
    # GCC's epilogues don't say that a register has been popped: its slot just ends up below sp.
    places = {
        register: place
        for register, place in machine.places.items()
        if not (place.how is Recovery.SAVED and machine.below_sp(place.number))
    }
    return machine.cfa, places


class _CfiInterpreter:
    def __init__(self, fde: Fde, cpu: Cpu) -> None:
        self.cie, self.cpu = fde.cie, cpu
        self.location = fde.function.start
        self.cfa = Cfa(-1, 0)
        self.places: dict[int, RegisterRule] = {}
        self.initial: dict[int, RegisterRule] = {}
        self.remembered: list[tuple[Cfa, dict[int, RegisterRule]]] = []

    def below_sp(self, offset: int) -> bool:
        return self.cfa.register == self.cpu.sp and not self.cfa.expression and offset < -self.cfa.offset

    def run(self, program: bytes, address: int) -> None:
        cursor = Cursor(program)
        while cursor and self.location <= address:
            op = cursor.byte()
            if op >> 6 == 1:  # advance_loc
                self.location += (op & 63) * self.cie.code_factor
            elif op >> 6 == 2:  # offset
                self._save(op & 63, cursor.uleb())
            elif op >> 6 == 3:  # restore
                self._set(op & 63, self.initial.get(op & 63))
            elif op:
                self._extended(op, cursor)

    def _set(self, register: int, place: RegisterRule | None) -> None:
        if place is None:
            self.places.pop(register, None)
        elif register <= _MAX_REGISTER:
            self.places[register] = place

    def _save(self, register: int, factored: int) -> None:
        offset = factored * self.cie.data_factor
        self._set(
            register, RegisterRule(Recovery.SAVED_BELOW if self.below_sp(offset) else Recovery.SAVED, offset)
        )

    def _extended(self, op: int, cursor: Cursor) -> None:
        factor = self.cie.data_factor
        match op:
            case 0x0E:  # def_cfa_offset
                self.cfa = Cfa(self.cfa.register, cursor.uleb(), self.cfa.expression)
            case 0x02 | 0x03 | 0x04:  # advance_loc1, 2 and 4
                self.location += cursor.unsigned(1 << (op - 2)) * self.cie.code_factor
            case 0x0A if len(self.remembered) < _MAX_REMEMBERED_STATES:  # remember_state
                self.remembered.append((self.cfa, dict(self.places)))
            case 0x0B if self.remembered:  # restore_state
                self.cfa, self.places = self.remembered.pop()
            case 0x01 if not self.cie.encoding & 0x70:  # set_loc
                self.location = cursor.pointer(self.cie.encoding)
            case 0x05:  # offset_extended
                self._save(cursor.uleb(), cursor.uleb())
            case 0x06:  # restore_extended
                register = cursor.uleb()
                self._set(register, self.initial.get(register))
            case 0x07:  # undefined
                self._set(cursor.uleb(), RegisterRule(Recovery.UNDEFINED))
            case 0x08:  # same_value
                self._set(cursor.uleb(), None)
            case 0x09:  # register
                self._set(cursor.uleb(), RegisterRule(Recovery.REGISTER, cursor.uleb()))
            case 0x0C:  # def_cfa
                self.cfa = Cfa(cursor.uleb(), cursor.uleb())
            case 0x0D:  # def_cfa_register
                self.cfa = Cfa(cursor.uleb(), self.cfa.offset)
            case 0x0F:  # def_cfa_expression
                self.cfa = Cfa(-1, self.cfa.offset, cursor.block())
            case 0x10:  # expression
                self._set(cursor.uleb(), RegisterRule(Recovery.SAVED_AT_EXPRESSION, 0, cursor.block()))
            case 0x11:  # offset_extended_sf
                self._save(cursor.uleb(), cursor.sleb())
            case 0x12:  # def_cfa_sf
                self.cfa = Cfa(cursor.uleb(), cursor.sleb() * factor)
            case 0x13:  # def_cfa_offset_sf
                self.cfa = self.cfa._replace(offset=cursor.sleb() * factor)
            case 0x14:  # val_offset
                self._set(cursor.uleb(), RegisterRule(Recovery.OFFSET, cursor.uleb() * factor))
            case 0x15:  # val_offset_sf
                self._set(cursor.uleb(), RegisterRule(Recovery.OFFSET, cursor.sleb() * factor))
            case 0x16:  # val_expression
                self._set(cursor.uleb(), RegisterRule(Recovery.EXPRESSION, 0, cursor.block()))
            case 0x2C | 0x2D:  # AARCH64_negate_ra_state: a signature is stripped whether or not there is one
                pass
            case 0x2E:  # GNU_args_size, which matters only to landing pads
                cursor.uleb()
            case 0x2F:  # GNU_negative_offset_extended
                self._save(cursor.uleb(), -cursor.uleb())
            case _:
                raise BadBinary(f"Unknown or misplaced call frame instruction {op:#x}.")
