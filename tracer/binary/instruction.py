"""What choosing a probe site needs to know of an instruction, whatever the CPU."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Flow(Enum):
    """Where execution goes after an instruction."""

    NEXT = auto()
    BRANCH = auto()  # to the target or the next instruction
    JUMP = auto()  # to the target, through the slot, or through a register if it has neither
    SWITCH = auto()  # through a jump table
    CALL = auto()
    RETURN = auto()


class Instruction(NamedTuple):
    address: int
    size: int
    mnemonic: str
    operands: str
    flow: Flow = Flow.NEXT
    target: int | None = None
    slot: int | None = None  # the GOT entry that a jump or a call goes through

    @property
    def end(self) -> int:
        return self.address + self.size


class Effect(NamedTuple):
    """What running an instruction changes. None in its place means that it may change anything."""

    argument: int | None = None  # the lowest argument register written, from 0
    stores: bool = False  # to memory other than the stack
    pushes: int = 0  # bytes


class Trap(Enum):
    """Recovery the kernel runs an instruction that a uprobe has displaced."""

    REFUSED = auto()
    STEPPED = auto()
    EMULATED = auto()


class InstructionSet(Protocol):
    """The interface of x86_64.py and arm64.py."""

    def decode(self, code: bytes, address: int) -> list[Instruction]:
        """Decodes from the first byte on, and stops early at one that starts no instruction."""

    def effect(self, instruction: Instruction) -> Effect | None: ...

    def trap(self, instruction: Instruction, code: bytes) -> Trap: ...

    def stub_slot(self, code: bytes, address: int) -> int | None:
        """Returns the GOT entry that the code jumps through, if it is a PLT stub."""

    def scan_calls(self, code: bytes, address: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the places that look like calls or jumps, and their targets or slots.

        Only decoding can confirm one.
        """
