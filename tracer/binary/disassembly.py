"""A binary's machine code, decoded one function at a time from the bounds in .eh_frame."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...base.errors import UnsupportedError
from . import arm64, x86_64
from .elf import Binary
from .instruction import Flow, Instruction, InstructionSet, Trap

_INSTRUCTION_SETS: dict[str, InstructionSet] = {"x86_64": x86_64, "aarch64": arm64}
_STUB_BYTES = 24
_PLT_SECTIONS = (".plt", ".plt.sec", ".plt.got")
JUMPS = (Flow.JUMP, Flow.BRANCH)


def refusal(binary: Binary, reason: str) -> UnsupportedError:
    """Returns the error for a binary whose code can't be probed exactly."""
    return UnsupportedError(
        f"{binary.path!r} can't be probed exactly: {reason}.",
        "A lower --level needs fewer probes, and `gilscope dump` none. Please report this build.",
    )


class Disassembly:
    """One binary's decoded code. A *piece* is what one FDE covers: a function, or its cold fragment."""

    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        self.cpu = _INSTRUCTION_SETS[binary.headers.cpu.name]
        self._plt = [range(s.address, s.address + s.size) for s in map(binary.section, _PLT_SECTIONS) if s]
        self._pieces: dict[range, dict[int, Instruction]] = {}

    def refusal(self, reason: str) -> UnsupportedError:
        return refusal(self.binary, reason)

    def required(self, name: str) -> int:
        """Returns the address of an exported symbol, or raises UnsupportedError."""
        address = self.binary.exported(name)
        if address is None:
            raise self.refusal(f"it doesn't export {name}")
        return address

    def piece(self, address: int) -> dict[int, Instruction]:
        """Returns the instructions of the piece that has one at this address, by address and in order."""
        bounds = self.binary.function_at(address)
        if bounds is None:
            raise self.refusal(f".eh_frame doesn't cover the code at {address:#x}")
        if bounds not in self._pieces:
            decoded = self.cpu.decode(self.binary.read(bounds.start, len(bounds)), bounds.start)
            if not decoded or decoded[-1].end != bounds.stop:
                raise self.refusal(f"the function at {bounds.start:#x} has an unknown instruction")
            self._pieces[bounds] = {instruction.address: instruction for instruction in decoded}
        if address not in self._pieces[bounds]:
            raise self.refusal(f"a jump to {address:#x} lands inside an instruction")
        return self._pieces[bounds]

    def starts_piece(self, address: int) -> bool:
        bounds = self.binary.function_at(address)
        return bounds is not None and bounds.start == address

    def straight_line(self, address: int) -> list[Instruction]:
        """Returns the instructions from an address up to and including the first that may jump."""
        piece, line = self.piece(address), []
        while instruction := piece.get(address):
            line.append(instruction)
            if instruction.flow is not Flow.NEXT:
                break
            address = instruction.end
        return line

    def offset(self, instruction: Instruction) -> int:
        offset = self.binary.file_offset(instruction.address)
        assert offset is not None  # it was decoded from there
        return offset

    def trap(self, instruction: Instruction) -> Trap:
        return self.cpu.trap(instruction, self.binary.read(instruction.address, instruction.size))

    def imported(self, instruction: Instruction) -> str | None:
        """Returns the symbol that a call or a jump reaches through the PLT or the GOT."""
        slot = instruction.slot if instruction.target is None else self._stub_slot(instruction.target)
        return None if slot is None else self.binary.imports.get(slot)

    def _stub_slot(self, address: int) -> int | None:
        if not any(address in section for section in self._plt):
            return None
        return self.cpu.stub_slot(self.binary.read(address, _STUB_BYTES), address)

    def destination(self, instruction: Instruction) -> int | None:
        """Returns where in this binary a call or a jump leads, if that is known."""
        name = self.imported(instruction)
        return instruction.target if name is None else self.binary.exported(name)

    def exits(self, piece: dict[int, Instruction]) -> Iterator[Instruction]:
        """Yields the jumps that leave a piece: tail calls, and those to and from a cold fragment."""
        return (each for each in piece.values() if each.flow in JUMPS and each.target not in piece)

    def neighbourhood(self, entry: int) -> list[Instruction]:
        """Returns the instructions of a function and of all that it jumps to, such as cold fragments."""
        piece = self.piece(entry)
        found = dict(piece)
        for jump in self.exits(piece):
            if jump.target is not None and jump.target not in found and not self.imported(jump):
                found.update(self.piece(jump.target))
        return list(found.values())

    def callers(self, name: str) -> set[int]:
        """Returns the starts of the pieces that call or jump to an exported function."""
        address = self.required(name)
        slots = [slot for slot, symbol in self.binary.imports.items() if symbol == name]
        found = set()
        for segment in self.binary.segments:
            if not segment.executable:
                continue
            text = self.binary.read(segment.address, segment.file_size)
            sites, targets = self.cpu.scan_calls(text, segment.address)
            stubs = [
                target
                for section in (self._plt if slots else [])
                for target in np.unique(
                    targets[(targets >= section.start) & (targets < section.stop)]
                ).tolist()
                if self._stub_slot(target) in slots
            ]
            for site in sites[np.isin(targets, [address, *slots, *stubs])].tolist():
                bounds = self.binary.function_at(site)
                if bounds is None or any(site in section for section in self._plt):
                    continue
                for each in self.piece(bounds.start).values():
                    if each.address <= site < each.end and self.destination(each) == address:
                        found.add(bounds.start)
        return found
