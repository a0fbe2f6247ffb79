import ctypes
import mmap
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from gilscope.tracefile.records import Owner
from gilscope.tracer.binary import files
from gilscope.tracer.binary.elf import BadBinary, Binary
from gilscope.tracer.process.live import LiveMemory
from gilscope.tracer.process.live_space import LiveAddressSpace
from gilscope.tracer.process.mapped_files import ProcessFiles
from gilscope.tracer.process.memory import Unreadable
from gilscope.tracer.stacks.symbolize import describe
from gilscope.tracer.stacks.unwind import unwind

from tests.binary.targets import library


def names(space, capture):
    return [describe(frame, Owner.PROGRAM).function for frame in unwind(space, *capture)[0]]


def load(target, path):
    """Lets the target load its library, and gives the arguments of the executable mmap."""
    target.resume()
    target.await_line()
    mapping = next(m for m in ProcessFiles(target.pid).code_mappings()[0] if m.path == str(path))
    return mapping.start, mapping.end - mapping.start, mapping.offset


@pytest.fixture
def plugin(tmp_path):
    return library(tmp_path / "plugin.so", "int first(void) { return 1; }")


def test_a_replaced_program_is_read_as_it_was_mapped(build, start, tmp_path, plugin):
    target = start(shutil.copy(build(), tmp_path), "plain")
    target.space.close()
    plugin.replace(tmp_path / "shop")
    space = LiveAddressSpace(target.pid)
    space.refresh(1)
    assert "shop::guarded()" in names(space, target.capture())
    assert space.module_at(target.printed[0]).binary.name == "shop"


def test_stacks_are_named_after_the_process_and_its_file_are_gone(build, start, tmp_path):
    target = start(shutil.copy(build(), tmp_path), "plain")
    capture = target.capture()
    target.kill()
    (tmp_path / "shop").unlink()
    target.space.refresh(20)
    assert "shop::guarded()" in names(target.space, capture)
    assert "shop::guarded()" in names(target.space.fork(target.pid), capture)
    assert target.space.name_static(target.printed[0]) == "shop::till"
    with pytest.raises(Unreadable):
        target.memory.u64(target.printed[0])
    with pytest.raises(Unreadable, match="gone"):
        LiveMemory(target.pid)


def test_a_file_truncated_after_it_was_opened_gives_a_cut_stack(build, start, tmp_path):
    target = start(shutil.copy(build(), tmp_path), "plain")
    capture = target.capture()
    target.kill()
    os.truncate(tmp_path / "shop", 100)
    assert unwind(target.space, *capture)[1]
    assert names(target.space, capture)[-1] == ""


@pytest.mark.parametrize("hint", ["./plugin.so", "{}/plugin.so"])
def test_a_mapping_is_added_after_the_process_has_died(build, start, tmp_path, plugin, hint):
    target = start(build(), "loading", plugin, cwd=tmp_path)
    mapping = load(target, plugin)
    target.kill()
    module = target.space.add_mapping(20, *mapping, hint.format(tmp_path))
    first = module.bias + module.binary.exported("first")
    assert mapping[0] <= first < mapping[0] + mapping[1]
    assert [target.space.module_at(first, time) for time in (19, 20, None)] == [None, module, module]
    assert target.space.add_mapping(21, *mapping, str(plugin)) is module


def test_a_wrong_hint_is_overruled_in_life_and_refused_in_death(build, start, plugin):
    target = start(build(), "loading", plugin)
    mapping = load(target, plugin)
    wrong = next(m.binary.path for m in target.space.modules if m.binary.soname == "libc.so.6")
    other = target.space.after_exec(target.space.pid)
    assert target.space.add_mapping(20, *mapping, wrong).binary.name == "plugin.so"
    target.kill()
    assert [other.add_mapping(20, *mapping, hint) for hint in (wrong, "", "/", "a\0b")] == [None] * 4


@pytest.mark.live
def test_a_library_upgraded_since_it_was_loaded_is_read_as_it_was(build, start, tmp_path, plugin):
    target = start(build(), "loading", plugin)
    mapping = load(target, plugin)
    library(tmp_path / "new.so", "int second(void) { return 2; }").replace(plugin)
    assert target.space.add_mapping(20, *mapping, str(plugin)).binary.exported("first")


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_later_mapping_wins_from_its_time_on(build, start, tmp_path, plugin, order):
    target = start(build(), "loading", plugin)
    mapping = load(target, plugin)
    target.kill()
    loads = [(20, plugin), (30, library(tmp_path / "next.so", "int second(void) { return 2; }"))]
    for time, path in (loads[i] for i in order):
        target.space.add_mapping(time, *mapping, str(path))
    found = [target.space.module_at(mapping[0], time).binary.name for time in (20, 29, 30, None)]
    assert found == ["plugin.so", "plugin.so", "next.so", "next.so"]


def test_a_refresh_drops_what_is_no_longer_mapped(build, start, plugin):
    target = start(build(), "loading", plugin)
    _, length, offset = load(target, plugin)
    module = target.space.add_mapping(20, 1 << 32, length, offset, str(plugin))
    target.space.refresh(30)
    assert [target.space.module_at(1 << 32, time) for time in (25, 30, None)] == [module, None, None]


@pytest.mark.live
def test_a_chrooted_process_gets_its_own_files_and_debug_file_by_build_id(build, start, tmp_path):
    program = build(link=("-static", "-Wl,--build-id=0xabcdef12"))
    debug = tmp_path / "usr/lib/debug/.build-id/ab/cdef12.debug"
    debug.parent.mkdir(parents=True)
    subprocess.run(["objcopy", "--only-keep-debug", program, tmp_path / "real.debug"], check=True)
    debug.symlink_to("/real.debug")
    subprocess.run(["objcopy", "--strip-all", program, tmp_path / "shop"], check=True)
    target = start("unshare", "--mount", f"--root={tmp_path}", "/shop", "plain")
    capture = target.capture()
    target.kill()
    assert target.space.module_at(target.printed[0]).binary.path == "/shop"
    assert "shop::guarded()" in names(target.space, capture)


def by_hand(root, path):
    return files._reopen(files._walk(root, path))


@pytest.mark.parametrize("opener", [files.open_within, by_hand])
def test_no_path_leads_out_of_the_root_or_to_a_special_file(tmp_path, opener):
    root = tmp_path / "root"
    (root / "lib").mkdir(parents=True)
    (tmp_path / "secret").write_text("outside")
    (root / "secret").write_text("inside")
    links = {"lib/up": "../../secret", "lib/top": "/secret", "out": tmp_path / "secret", "loop": "loop"}
    for name, to in links.items():
        (root / name).symlink_to(to)
    os.mkfifo(root / "fifo")
    folder = files.Descriptor(os.open(root, os.O_PATH))
    for path in ("/lib/up", "lib/top", "../secret", "/lib/../../secret"):
        assert files.File(opener(folder.fd, path)).read(0, 99) == b"inside"
    for path in ("out", "loop", "fifo", "lib"):
        with pytest.raises(OSError):
            opener(folder.fd, path)


def test_a_file_is_opened_once_and_closed_with_its_last_user(plugin):
    binary = Binary.open(plugin)
    assert Binary.open(plugin) is binary
    link = Path(f"/proc/self/fd/{binary.fd}")
    del binary
    assert not link.exists()
    with pytest.raises(BadBinary, match="ELF"):
        Binary.open(__file__)


def test_memory_is_read_up_to_the_first_bad_page(build, start):
    target = start(build(), "plain")
    _, sp, _ = target.capture()
    assert 0 < len(target.memory.read_upto(sp, 1 << 40)) < 8 << 20
    for address in (0, -1, 1 << 63, 1 << 64):
        with pytest.raises(Unreadable):
            target.memory.u32(address)


def test_a_second_mapping_of_a_librarys_page_is_no_module(tmp_path):
    """libffi maps its page of trampolines in this way."""
    path = library(tmp_path / "wide.so", 'void wide(void) { asm(".fill 20000, 1, 0"); }')
    ctypes.CDLL(str(path))
    [code] = (segment for segment in Binary.open(path).segments if segment.executable)
    offset = (code.offset & -mmap.PAGESIZE) + mmap.PAGESIZE
    space = LiveAddressSpace(os.getpid())
    space.refresh(1)
    before = [(module.binary, module.bias) for module in space.modules]

    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 1, mmap.MAP_PRIVATE, mmap.PROT_EXEC, offset=offset),
    ):
        mappings = ProcessFiles(os.getpid()).code_mappings()[0]
        [stray] = (each for each in mappings if (each.path, each.offset) == (str(path), offset))
        assert space.add_mapping(2, stray.start, mmap.PAGESIZE, offset, str(path)) is None
        fresh = LiveAddressSpace(os.getpid())
        for each in (space, fresh):
            each.refresh(3)
            assert [(module.binary, module.bias) for module in each.modules] == before
