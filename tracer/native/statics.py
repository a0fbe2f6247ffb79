"""Names for locks that lie in a binary's static data."""

from __future__ import annotations

from .elf import Binary
from .procfs import Root


def name_data(binary: Binary, root: Root, address: int) -> str:
    symbol = binary.symbol_at(address)
    if symbol is None:
        return f"{binary.name}+{address:#x}"
    return symbol.name if address == symbol.address else f"{symbol.name}+{address - symbol.address:#x}"
