import struct
import subprocess
import sys

import pytest
from gilscope.tracefile.records import Owner
from gilscope.tracer.binary.cpu import ARM64, CPU, X86_64
from gilscope.tracer.binary.elf import Binary
from gilscope.tracer.stacks.symbolize import describe
from gilscope.tracer.stacks.unwind import unwind

from tests.binary.targets import library

x86_only = pytest.mark.skipif(CPU is not X86_64, reason="on arm64, /proc lacks the link register too")


def assert_same_as_backtrace(target, frames):
    expected = target.printed[3:]
    assert len(expected) > 5
    assert [frame.pc for frame in frames[-len(expected) :]] == expected


@pytest.mark.parametrize("way", ["plain", "alloca", "realigned", "noreturn", "thread", "orphan", "signal"])
def test_a_stack_without_frame_pointers_is_whole_and_agrees_with_libgcc(build, start, way):
    target = start(build(), way)
    frames, cut = target.unwind()
    assert not cut
    assert_same_as_backtrace(target, frames)
    assert [frame.cfa for frame in frames[:-1]] == [frame.sp for frame in frames[1:]]


@pytest.mark.parametrize(
    "link", [("-no-pie",), ("-s",), ("-Wl,--no-eh-frame-hdr",), ("-Wl,-z,noseparate-code",)]
)
def test_every_way_of_linking_unwinds(build, start, link):
    frames, cut = start(build(link=link), "plain").unwind()
    assert not cut
    assert len(frames) == len(start(build(), "plain").unwind()[0])


def test_a_call_that_ends_its_function_is_not_put_in_the_next_one(build, start):
    names = [frame.function for frame in start(build(), "noreturn").frames()]
    assert names[names.index("shop::never_returns()") + 1] == "shop::ends_in_a_call()"


def test_only_a_frame_with_destructors_is_marked_for_cleanup(build, start):
    frames = start(build(), "alloca").frames()
    assert [f.function for f in frames if f.cleanup and f.function.startswith("shop::")] == [
        "shop::guarded()"
    ]


def test_the_stack_is_whole_at_every_instruction_through_plt_loader_and_vdso(build, start):
    target = start(build(link=("-Wl,-z,lazy",)), "busy")
    outermost = target.printed[-3:]
    seen = set()
    with target.stopped():
        target.resume()
        for _ in range(3000):
            target.step()
            frames, cut = target.unwind(target.registers())
            assert not cut, describe(frames[-1], Owner.PROGRAM)
            assert [frame.pc for frame in frames[-3:]] == outermost
            seen.add(frames[0].module.binary.name)
    assert {"shop", "[vdso]", "libc.so.6"} < seen


def test_a_constructor_run_by_the_loader_has_a_whole_stack(build, start, tmp_path):
    source = """#include <unistd.h>
    __attribute__((constructor)) void early(void) { char c; write(1, "0\\n", 2); read(0, &c, 1); }"""
    frames, cut = start(build(), env={"LD_PRELOAD": library(tmp_path / "early.so", source)}).unwind()
    assert not cut
    assert frames[-1].module.binary.name.startswith("ld-")


def test_a_short_copy_gives_the_inner_frames_and_is_cut(build, start):
    target = start(build(), "plain")
    registers, sp, stack = target.capture()
    whole, _ = unwind(target.space, registers, sp, stack)
    frames, cut = unwind(target.space, registers, sp, stack[: whole[4].sp - sp])
    assert cut
    assert [frame.pc for frame in frames] == [frame.pc for frame in whole[:5]]


@x86_only
@pytest.mark.parametrize("flags", [(), ("-fno-omit-frame-pointer",)])
def test_sp_and_pc_alone_unwind_frames_of_fixed_size(build, start, flags):
    target = start(build(*flags), "alloca")
    frames, cut = target.unwind(target.sp_and_pc)
    assert not cut
    assert_same_as_backtrace(target, frames)


@x86_only
def test_an_unknown_frame_pointer_below_alloca_cuts_the_stack(build, start, tmp_path):
    source = """#include <unistd.h>
    int size = 99;
    __attribute__((constructor)) void early(void) {
        write(1, "0\\n", 2); read(0, __builtin_alloca(size), 1); }"""
    target = start(build(), env={"LD_PRELOAD": library(tmp_path / "early.so", source)})
    frames, cut = target.unwind(target.sp_and_pc)
    assert cut
    assert describe(frames[-1], Owner.PROGRAM).function == "early"
    assert not target.unwind()[1]


def test_a_pc_in_no_binary_is_one_nameless_frame(build, start):
    frames, cut = unwind(start(build(), "plain").space, {CPU.pc: 4096, CPU.sp: 8192}, 8192, bytes(64))
    assert cut
    assert [describe(frame, Owner.PROGRAM).function for frame in frames] == [""]


def test_arm64_strips_signatures_and_crosses_a_signal_trampoline(build, start, tmp_path):
    pytest.importorskip("ziglang")
    source = tmp_path / "arm.s"
    source.write_text("""
        .globl leaf, signer, trampoline, outermost
        leaf: .cfi_startproc; nop; ret; .cfi_endproc
        signer: .cfi_startproc; hint 25; .cfi_negate_ra_state
            stp x29, x30, [sp, -32]!; .cfi_def_cfa_offset 32; .cfi_offset 29, -32; .cfi_offset 30, -24
            blr x0; nop; .cfi_endproc
        nop
        trampoline: mov x8, 139; svc 0
        outermost: .cfi_startproc; .cfi_undefined 30; nop; .cfi_endproc
    """)
    path = tmp_path / "arm.so"
    zig = [sys.executable, "-m", "ziglang"]
    subprocess.run([*zig, "clang", "-target", "aarch64-linux", "-c", source, "-o", f"{path}.o"], check=True)
    subprocess.run(
        [*zig, "ld.lld", "-shared", "--eh-frame-hdr", "-zseparate-code", f"{path}.o", "-o", path], check=True
    )
    code = next(segment for segment in Binary.open(path).segments if segment.executable)
    space = start(build(), "plain").space
    module = space.add_mapping(20, 1 << 32, code.file_size, code.offset, str(path))
    leaf, signer, trampoline, outermost = (
        module.bias + module.binary.exported(name) for name in ("leaf", "signer", "trampoline", "outermost")
    )
    stack = struct.pack("<4Q312x33Q", 0, trampoline | 0x2B << 48, 0, 0, *range(31), 0x9000, outermost)
    frames, cut = unwind(space, {31: 0x8000, 32: leaf, 30: signer + 12}, 0x8000, stack, cpu=ARM64)
    assert not cut
    expected = [(leaf, 0x8000), (signer + 12, 0x8000), (trampoline, 0x8020), (outermost, 0x9000)]
    assert [(frame.pc, frame.sp) for frame in frames] == expected
