"""Names for locks that lie in a binary's static data."""

from __future__ import annotations

from .debugfile import symbol_at
from .demangle import demangle
from .elf import Binary, Symbol
from .files import FileSystem

# Neighbours in glibc's struct rtld_global, in this order. The third came with glibc 2.35.
_LOADER_LOCKS = ("dl_load_lock", "dl_load_write_lock", "dl_load_tls_lock")
_MUTEX_KIND_OFFSET = 16  # the offset of __kind, which is 1 in a recursive mutex


def name_data(binary: Binary, root: FileSystem, address: int) -> str:
    """Returns a name for an address in a binary: a symbol, or else the file's name and an offset."""
    symbol = symbol_at(binary, root, address)
    if symbol is None:
        return f"{binary.name}+{address:#x}"
    if symbol.name == "_rtld_global":
        return _loader_locks(binary, symbol).get(address, "the dynamic loader's lock")
    name = demangle(symbol.name)
    return name if address == symbol.address else f"{name}+{address - symbol.address:#x}"


def _loader_locks(loader: Binary, struct: Symbol) -> dict[int, str]:
    """Returns the names of the locks in the loader's `_rtld_global`, by address.

    Their offsets vary, but in the file they are the struct's only run of recursive mutex initializers.
    """
    data = loader.read(struct.address, min(struct.size, 1 << 16))
    size = loader.headers.cpu.mutex_size
    mutex = (bytes(_MUTEX_KIND_OFFSET) + b"\1").ljust(size, b"\0")
    first = data.find(mutex * 2)
    count = (data.rfind(mutex * 2) - first) // size + 2
    if first < 0 or count > len(_LOADER_LOCKS) or not data.startswith(mutex * count, first):
        return {}
    return {struct.address + first + size * i: name for i, name in enumerate(_LOADER_LOCKS[:count])}
