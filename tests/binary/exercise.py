"""Asks a possibly malformed binary all that the tracer asks, for the property tests and the fuzzer."""

import os
import struct

from gilscope.tracer.binary.cpu import X86_64
from gilscope.tracer.binary.debugfile import debug_file
from gilscope.tracer.binary.dwarf_lines import LineTable
from gilscope.tracer.binary.dwarf_sections import Budget
from gilscope.tracer.binary.elf import BadBinary, Binary
from gilscope.tracer.process.root import Root
from gilscope.tracer.process.space import AddressSpace, Module, load_bias
from gilscope.tracer.stacks import unwind as unwinding


def exercise(data):
    """Returns what it found: symbols, lines and stacks."""
    fd = os.memfd_create("binary")
    os.write(fd, data)
    try:
        binary = Binary.adopt(fd, "/nowhere/binary")
    except BadBinary:
        return [], [], []
    _ = binary.build_id, binary.needed, binary.soname, binary.imports, binary.address_of("main")
    code = [segment for segment in binary.segments if segment.executable]
    if not code or load_bias(binary, code[0].address & -4096, code[0].offset & -4096) is None:
        return [], [], []
    space = AddressSpace(Root.own())
    module = space.add(Module(binary, 0, space.root))
    debug_file(binary, module.root)
    space.static_ranges()
    starts = [start for start in binary.frames.starts()[:24].tolist() if start >= 0] or [code[0].address]
    addresses = [start + offset for start in starts for offset in (0, 9, 40)]
    table = LineTable(binary.headers, Budget())
    stack = struct.pack(f"<{len(addresses)}Q", *addresses) * 4
    cpu = binary.headers.cpu
    stacks = []
    for address in addresses:
        registers = dict.fromkeys(range(33), 0x8040) if address & 1 or cpu is not X86_64 else {}
        stacks.append(
            unwinding.unwind(space, registers | {cpu.sp: 0x8000, cpu.pc: address}, 0x8000, stack, cpu=cpu)
        )
    unwinding._rule.cache_clear()  # which would hold a descriptor for each input
    unwinding.frame_depth.cache_clear()
    return [(a, binary.symbol_at(a)) for a in addresses], [table.at(a) for a in addresses], stacks
