"""Our readers of ELF headers, symbols, CFI and lines, checked against pyelftools on real binaries."""

import ctypes
import itertools
import os
import posixpath
import subprocess
import sys
from pathlib import Path

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile
from gilscope.tracer.binary.cfi import Recovery, row_at
from gilscope.tracer.binary.dwarf_lines import LineTable
from gilscope.tracer.binary.dwarf_sections import Budget
from gilscope.tracer.binary.elf import Binary

SYSTEM = ["libc.so.6", "libgcc_s.so.1", "python"]
GNU_ARGS_SIZE = 0x2E
RULES = {
    Recovery.UNDEFINED: "UNDEFINED",
    Recovery.SAVED: "OFFSET",
    Recovery.SAVED_BELOW: "OFFSET",
    Recovery.OFFSET: "VAL_OFFSET",
    Recovery.REGISTER: "REGISTER",
    Recovery.SAVED_AT_EXPRESSION: "EXPRESSION",
    Recovery.EXPRESSION: "VAL_EXPRESSION",
}


def system_path(name):
    if name == "python":
        return os.path.realpath(sys.executable)
    ctypes.CDLL(name)
    paths = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return next(path for path in paths if path.endswith(f"/{name}"))


@pytest.fixture
def both(request, build):
    """Returns our Binary and pyelftools' ELFFile of a system binary, or of our program with these flags."""
    name = request.param
    path = system_path(name) if name in SYSTEM else build(*name.split())
    with Path(path).open("rb") as file:
        yield Binary.open(path), ELFFile(file)


def on(*names):
    return pytest.mark.parametrize("both", names, indirect=True)


@on(*SYSTEM, "-O2")
def test_headers_and_dynamic_entries_agree(both):
    ours, theirs = both
    assert [(s.name, s.flags, s.address, s.offset, s.size) for s in ours.headers.sections] == [
        (s.name, s["sh_flags"], s["sh_addr"], s["sh_offset"], s["sh_size"]) for s in theirs.iter_sections()
    ]
    assert [(s.flags, s.address, s.offset, s.file_size, s.size) for s in ours.segments] == [
        (s["p_flags"], s["p_vaddr"], s["p_offset"], s["p_filesz"], s["p_memsz"])
        for s in theirs.iter_segments("PT_LOAD")
    ]
    dynamic = theirs.get_section_by_name(".dynamic")
    assert ours.needed == [tag.needed for tag in dynamic.iter_tags("DT_NEEDED")]
    assert ours.soname == next((tag.soname for tag in dynamic.iter_tags("DT_SONAME")), None)


@on(*SYSTEM)
def test_exports_and_imports_agree(both):
    ours, theirs = both
    symbols = list(theirs.get_section_by_name(".dynsym").iter_symbols())
    versions = [entry["ndx"] for entry in theirs.get_section_by_name(".gnu.version").iter_symbols()]
    exports = {
        symbol.name: symbol["st_value"]
        for symbol, version in zip(symbols, versions, strict=True)
        if symbol["st_shndx"] != "SHN_UNDEF"
        and symbol["st_info"]["bind"] != "STB_LOCAL"
        and not (isinstance(version, int) and version & 0x8000)  # an old version
    }
    assert {name: ours.exported(name) for name in exports} == exports
    imports = {
        entry["r_offset"]: symbols[entry["r_info_sym"]].name
        for section in theirs.iter_sections("SHT_RELA")
        for entry in section.iter_relocations()
        if entry["r_info_type"] in ours.headers.cpu.got_relocations
    }
    assert imports
    assert ours.imports == imports


@on("libc.so.6", "-O2")
def test_each_symbol_is_found_at_its_first_and_last_byte(both):
    ours, theirs = both
    table = theirs.get_section_by_name(".symtab") or theirs.get_section_by_name(".dynsym")
    aliases = {}
    for symbol in table.iter_symbols():
        is_named_code_or_data = symbol["st_info"]["type"] in ("STT_FUNC", "STT_OBJECT", "STT_LOOS")
        if is_named_code_or_data and symbol["st_size"] and symbol["st_shndx"] != "SHN_UNDEF":
            aliases.setdefault(symbol["st_value"], {})[symbol.name.partition("@")[0]] = symbol["st_size"]
    assert len(aliases) > 15
    for start, sizes in aliases.items():
        for address in (start, start + min(sizes.values()) - 1):
            found = ours.symbol_at(address)
            assert (found.address, found.name in sizes) == (start, True)


@on("libc.so.6", "libgcc_s.so.1", "-O2", "-fno-omit-frame-pointer")
def test_every_row_of_call_frame_information_agrees(both):
    ours, theirs = both
    cpu, rows = ours.headers.cpu, 0
    for entry in theirs.get_dwarf_info(follow_links=False).EH_CFI_entries():
        if not isinstance(entry, FDE) or not entry["address_range"]:
            continue
        start = entry["initial_location"]
        fde = ours.frames.find(start)
        assert fde.function == range(start, start + entry["address_range"])
        # pyelftools raises on this instruction, which changes no row.
        entry.instructions = [each for each in entry.instructions if each.opcode != GNU_ARGS_SIZE]
        # Of several rows for one address, the last counts.
        for address, row in {row["pc"]: row for row in entry.get_decoded().table}.items():
            if address in fde.function:
                assert_same_row(*row_at(fde, address, cpu), row, cpu)
                rows += 1
    assert rows > 50


def assert_same_row(cfa, rules, row, cpu):
    if row["cfa"].expr:
        assert cfa.expression == bytes(row["cfa"].expr)
    else:
        assert cfa == (row["cfa"].reg, row["cfa"].offset, b"")
    expected = {
        register: (rule.type, bytes(rule.arg) if isinstance(rule.arg, list) else rule.arg or 0)
        for register, rule in row.items()
        if isinstance(register, int) and rule.type != "SAME_VALUE"
    }
    found = {register: (RULES[rule.how], rule.expression or rule.number) for register, rule in rules.items()}
    assert found.items() <= expected.items()
    # We leave out a register that has been popped, whose slot is below the stack pointer.
    for register in expected.keys() - found.keys():
        kind, offset = expected[register]
        assert (kind, cfa.register) == ("OFFSET", cpu.sp)
        assert offset < -cfa.offset


@pytest.mark.parametrize("flag", ["-gdwarf-4", "-gdwarf-5"])
def test_every_line_agrees_where_nothing_was_inlined(tmp_path, flag):
    # pyelftools gives the innermost line of inlined code, and we the outermost.
    source = Path(__file__).parents[1] / "programs" / "every_libc_lock.c"
    path = tmp_path / "locks.so"
    options = ["-shared", "-fPIC", "-O2", "-fno-inline", "-U_FORTIFY_SOURCE", "-D_GNU_SOURCE", flag]
    subprocess.run(["gcc", *options, source, "-o", path], check=True)
    expected = {}
    with path.open("rb") as file:
        dwarf = ELFFile(file).get_dwarf_info()
        program = dwarf.line_program_for_CU(next(dwarf.iter_CUs()))
        first_file = 0 if program["version"] >= 5 else 1
        states = [entry.state for entry in program.get_entries() if entry.state]
        for state, following in itertools.pairwise(states):
            name = posixpath.basename(program["file_entry"][state.file - first_file].name.decode())
            if not state.end_sequence:
                expected |= dict.fromkeys(range(state.address, following.address), (name, state.line))
    table = LineTable(Binary.open(path).headers, Budget(60))
    found = {address: table.at(address)[0][1:] for address in expected}
    assert len(expected) > 300
    assert {address: (Path(file).name, line) for address, (file, line) in found.items()} == expected
