"""Reads DWARF's encodings from bytes. Running off their end raises BadBinary."""

from __future__ import annotations

from .files import BadBinary

MASK = (1 << 64) - 1


class Cursor:
    """A position in some bytes, which each read advances. It is true while bytes are left."""

    __slots__ = ("address", "at", "data")

    def __init__(self, data: bytes, address: int = 0) -> None:
        self.data = data
        self.address = address  # of the first byte
        self.at = 0

    def __bool__(self) -> bool:
        return self.at < len(self.data)

    def take(self, size: int) -> bytes:
        data = self.data[self.at : self.at + size]
        if len(data) != size:
            raise BadBinary("A DWARF record is cut short.")
        self.at += size
        return data

    def rest(self) -> bytes:
        return self.take(len(self.data) - self.at)

    def byte(self) -> int:
        try:
            value = self.data[self.at]
        except IndexError:
            raise BadBinary("A DWARF record is cut short.") from None
        self.at += 1
        return value

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def signed(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little", signed=True)

    def uleb(self) -> int:
        value = self.byte()
        if value < 0x80:
            return value
        value &= 0x7F
        for shift in range(7, 70, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise BadBinary("A DWARF number is too long.")

    def sleb(self) -> int:
        start = self.at
        value = self.uleb()
        bits = 7 * (self.at - start)
        return value - (1 << bits) if value >> (bits - 1) else value

    def block(self) -> bytes:
        return self.take(self.uleb())

    def string(self) -> bytes:
        text = self.take(self.data.find(0, self.at) - self.at)
        self.at += 1
        return text

    def pointer(self, encoding: int) -> int:
        """Reads a DW_EH_PE value, absolute or relative to its place. An indirect one is not followed."""
        base = self.address + self.at if encoding & 0x70 == 0x10 else 0
        form = encoding & 0x0F
        if encoding & 0x70 > 0x10 or form & 7 > 4:
            raise BadBinary(f"Unknown pointer encoding {encoding:#x}.")
        if form & 7 == 1:
            return (base + (self.sleb() if form & 8 else self.uleb())) & MASK
        size = (8, 0, 2, 4, 8)[form & 7]
        return (base + (self.signed(size) if form & 8 else self.unsigned(size))) & MASK
