import shutil
import subprocess
import sys
import time

import pytest
from gilscope.tracer.binary import demangle as demangling
from gilscope.tracer.binary.demangle import demangle, demangle_type
from gilscope.tracer.binary.dwarf_lines import LineTable
from gilscope.tracer.binary.dwarf_sections import Budget
from gilscope.tracer.binary.elf import Binary

from tests.binary.targets import SOURCE, library, line_of


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def assert_named_with_lines(target):
    places = [(frame.function, frame.file, frame.line) for frame in target.frames()]
    assert ("shop::guarded()", str(SOURCE), line_of("the guarded call")) in places
    assert ("void shop::count<long>(long)", str(SOURCE), line_of("the inlined call")) in places


@pytest.mark.parametrize("flags", [(), ("-gdwarf-4",), ("-gdwarf-2",)])
def test_frames_have_full_names_and_the_line_in_the_named_function(build, start, flags):
    assert_named_with_lines(start(build(*flags), "plain"))


@pytest.mark.parametrize(
    "edit", ["--compress-debug-sections=zlib", "--compress-debug-sections=zstd", "-R.debug_aranges"]
)
def test_lines_are_read_from_compressed_or_unindexed_dwarf(build, start, tmp_path, edit):
    if subprocess.run(["objcopy", edit, build(), tmp_path / "shop"]).returncode:
        pytest.skip(f"this objcopy lacks {edit}")
    assert_named_with_lines(start(tmp_path / "shop", "plain"))


@pytest.mark.parametrize("flags", [(), ("-gdwarf-4",)])
def test_every_line_and_inlined_call_agrees_with_addr2line(build, flags):
    binary = Binary.open(build(*flags))
    text = binary.section(".text")
    addresses = range(text.address, text.address + text.size)
    table = LineTable(binary.headers, Budget(60))
    # The code is the same in both builds, and binutils 2.40 gets a sequence's first file wrong in DWARF 5.
    answers = run("addr2line", "-ai", "-e", build("-gdwarf-4"), *map(hex, addresses)).split("0x")[1:]
    expected = [[line.split()[0] for line in answer.splitlines()[1:]] for answer in answers]
    ours = {address: table.at(address) for address in addresses if binary.function_at(address)}
    pairs = [
        (ours[a], theirs)
        for a, theirs in zip(addresses, expected, strict=True)
        if a in ours and "?" not in "".join(theirs)
    ]
    assert len(pairs) > 500
    assert max(len(theirs) for _, theirs in pairs) > 2
    assert [pair for pair in pairs if [f"{each.file}:{each.line}" for each in pair[0]] != pair[1]] == []


def test_lines_are_read_from_clangs_indexed_forms(tmp_path):
    pytest.importorskip("ziglang")
    source = tmp_path / "two.c"
    source.write_text("""int puts(const char *);
        static inline void inner(void) { puts("a"); }
        void first(void) { inner(); puts("b"); }
        void second(void) { puts("c"); }""")
    flags = ["-c", "-O1", "-gdwarf-5", "-fPIC", "-ffunction-sections"]
    run(sys.executable, "-m", "ziglang", "clang", *flags, source, "-o", tmp_path / "two.o")
    # Only gcc's unit gets into .debug_aranges.
    (tmp_path / "other.c").write_text("int other(void) { return 1; }")
    run("gcc", "-g", "-shared", tmp_path / "two.o", tmp_path / "other.c", "-o", tmp_path / "two.so")
    binary = Binary.open(tmp_path / "two.so")
    table = LineTable(binary.headers, Budget(60))
    for name, line in (("first", 3), ("second", 4)):
        lines = [table.at(at) for at in binary.function_at(binary.exported(name))]
        assert {each[-1] for each in lines} == {(None, str(source), line)}
        assert [*{one for each in lines for one in each[:-1]}] == [("inner", str(source), 2)] * (
            name == "first"
        )


def test_lines_stop_when_their_budget_is_spent(build):
    binary = Binary.open(build())
    main = binary.address_of("main")
    assert LineTable(binary.headers, Budget(60)).at(main)
    assert LineTable(binary.headers, Budget(0)).at(main) == []


def split(program, folder):
    run("objcopy", "--only-keep-debug", program, folder / "shop.debug")
    run("objcopy", "--strip-all", f"--add-gnu-debuglink={folder}/shop.debug", program, folder / "shop")
    return folder / "shop"


@pytest.mark.parametrize("link", [("-Wl,--build-id",), ("-Wl,--build-id=none",)])
def test_a_debuglink_gives_symbols_and_lines(build, start, tmp_path, link):
    target = start(split(build(link=link), tmp_path), "plain")
    assert_named_with_lines(target)
    assert target.space.name_static(target.printed[0]) == "shop::till"


@pytest.mark.parametrize("link", [("-Wl,--build-id",), ("-Wl,--build-id=none",)])
def test_the_debug_file_of_another_build_is_not_used(build, start, tmp_path, link):
    program = split(build(link=link), tmp_path)
    run("objcopy", "--only-keep-debug", build("-gdwarf-4", link=link), tmp_path / "shop.debug")
    assert {(f.function, f.line) for f in start(program, "plain").frames() if f.library == "shop"} == {
        ("", None)
    }


def test_a_stripped_frame_has_an_offset_that_addr2line_takes(build, start, tmp_path):
    run("objcopy", "--strip-all", build(), tmp_path / "shop")
    frames = [frame for frame in start(tmp_path / "shop", "plain").frames() if frame.library == "shop"]
    assert {frame.function for frame in frames} == {""}
    assert f"Build ID: {frames[0].build_id}\n" in run("readelf", "-n", build())
    assert run("addr2line", "-fCe", build(), hex(frames[0].offset)).startswith("shop::wait_here()\n")


def test_an_address_past_a_symbols_end_has_no_name_and_the_public_alias_wins(tmp_path):
    source = """int __inner(void) { return 1; }
    extern int outer_name(void) __attribute__((weak, alias("__inner")));
    __attribute__((used)) static int hidden(void) { return 2; }"""
    for style in ("gnu", "sysv"):
        binary = Binary.open(library(tmp_path / style, source, "-s", f"-Wl,--hash-style={style}"))
        symbol = binary.symbol_at(binary.exported("__inner"))
        assert symbol.name == "outer_name"
        assert binary.symbol_at(symbol.address + symbol.size) is None
        assert binary.address_of("hidden") is None


def test_exports_and_imports_agree_with_readelf(build, start):
    libc = next(m.binary for m in start(build(), "plain").space.modules if m.binary.soname == "libc.so.6")
    rows = [line.split() for line in run("readelf", "-W", "--dyn-syms", libc.path).splitlines()]
    defaults = {row[7].split("@")[0]: int(row[1], 16) for row in rows if len(row) == 8 and "@@" in row[7]}
    assert len(defaults) > 1000
    assert {name: libc.exported(name) for name in defaults} == defaults
    rows = [
        line.split()
        for line in run("readelf", "-Wr", build()).splitlines()
        if "_SLOT" in line or "GLOB_DAT" in line
    ]
    assert Binary.open(build()).imports == {int(row[0], 16): row[4].split("@")[0] for row in rows}
    assert "libc.so.6" in Binary.open(build()).needed


def test_static_locks_are_named_and_heap_and_stack_are_not(build, start):
    target = start(build(), "plain")
    addresses = [*target.printed[:3], target.sp_and_pc[min(target.sp_and_pc)]]
    assert [target.space.name_static(a) for a in addresses] == ["shop::till", "shop::safe+0x18", None, None]
    assert (target.space.static_ranges().ravel().searchsorted(addresses, "right") % 2).tolist() == [
        1,
        1,
        0,
        0,
    ]


def test_a_stripped_static_lock_is_named_by_library_and_offset(build, start, tmp_path):
    run("objcopy", "--strip-all", build(), tmp_path / "shop")
    target = start(tmp_path / "shop", "plain")
    offset = Binary.open(build()).address_of("_ZN4shop4tillE")
    assert target.space.name_static(target.printed[0]) == f"shop+{offset:#x}"


def loader_locks_held(target):
    loader = next(m for m in target.space.modules if m.binary.exported("_rtld_global"))
    struct = loader.binary.symbol("_rtld_global")
    start = loader.bias + struct.address
    held = [a for a in range(start, start + struct.size - 8, 8) if target.memory.u32(a + 8) == target.tid]
    return [target.space.name_static(address) for address in held]


def test_the_loaders_locks_are_told_apart(build, start, tmp_path):
    assert loader_locks_held(start(build(), "iterating")) == ["dl_load_write_lock"]
    source = """#include <unistd.h>
    __attribute__((constructor)) void early(void) { char c; write(1, "0\\n", 2); read(0, &c, 1); }"""
    target = start(build(), "loading", library(tmp_path / "early.so", source))
    target.resume()
    target.await_line()
    assert loader_locks_held(target) == ["dl_load_lock"]


@pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc")
def test_rust_frames_are_demangled_and_have_lines(start, tmp_path):
    source = tmp_path / "till.rs"
    source.write_text("""#[inline(never)] fn wait_here() {
        println!("0");
        std::io::stdin().read_line(&mut String::new()).unwrap(); }
        fn main() { wait_here(); println!(); }""")
    run("rustc", "-g", "-Copt-level=1", source, "-o", tmp_path / "till")
    frames = start(tmp_path / "till").frames()
    assert ("till::wait_here", str(source), 3) in [(f.function, f.file, f.line) for f in frames]


@pytest.mark.parametrize(
    ("mangled", "name"),
    [
        ("take_gil.lto_priv.0", "take_gil"),
        ("_ZN2at3fooEi.isra.0.cold", "at::foo(int)"),
        ("_ZGVZ3getvE5table", "guard variable for get()::table"),
        ("_ZN2atL5mutexE", "at::mutex"),
        (
            "_ZN42_$LT$$RF$T$u20$as$u20$core..fmt..Debug$GT$3fmt17h0123456789abcdefE.llvm.12",
            "<&T as core::fmt::Debug>::fmt",
        ),
        ("runtime.main", "runtime.main"),
        ("_Znonsense", "_Znonsense"),
        ("_Z1f\n_Z1g", "_Z1f\n_Z1g"),
        ("i", "i"),
    ],
)
def test_names_read_as_people_write_them(mangled, name):
    assert demangle(mangled) == name


def test_rusts_newer_mangling_is_read():
    pytest.importorskip("pycxxfilt")
    assert demangle("_RNvCs1234_4till9wait_here") == "till::wait_here"


def test_thrown_types_are_demangled():
    names = ["N3c105ErrorE", "i", "*N12_GLOBAL__N_11EE", "?"]
    assert [demangle_type(name) for name in names] == ["c10::Error", "int", "(anonymous namespace)::E", "?"]


def test_libstdcxx_stands_in_where_pycxxfilt_is_missing(monkeypatch):
    monkeypatch.setattr(demangling, "find_spec", lambda name: None)
    demangler = demangling._Demangler()
    assert demangler.ask("_ZN2at3fooEi") == "at::foo(int)"
    demangler.stop()


def test_a_name_that_expands_without_bound_stays_mangled_and_spoils_no_other():
    bomb = "_Z1f1AIiiE" + "".join(f"S_IS{n}_S{n}_E" for n in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    began = time.monotonic()
    assert demangle(bomb) == bomb
    assert time.monotonic() - began < 30
    assert demangle("_Z5afterv") == "after()"
