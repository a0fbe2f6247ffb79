"""The choice of sites in small functions, assembled for each CPU. A label marks each right answer."""

import platform
import sys
from importlib.util import find_spec

import pytest
from gilscope.tracer.binary.disassembly import Disassembly
from gilscope.tracer.binary.elf import Binary
from gilscope.tracer.sources.ebpf.sites import libc
from gilscope.tracer.sources.ebpf.sites.choice import (
    ProbedFunction,
    keeps_first_argument,
    probe_function,
    probe_functions,
    result_probes,
)
from gilscope.tracer.sources.ops import Hint, Op

from gilscope.base.errors import UnsupportedError
from tests.probes.hits import compile_program

X86, ARM = "x86_64", "aarch64"


@pytest.fixture
def assemble(tmp_path):
    def assemble(cpu, *options, **functions):
        lines = [".intel_syntax noprefix"] if cpu == X86 else []
        for name, body in functions.items():
            lines += [
                f".globl {name}",
                f".type {name}, %function",
                f"{name}:",
                f".L{name}:",
                ".cfi_startproc",
            ]
            lines += [*body.split(";"), ".cfi_endproc"]
        source, output = tmp_path / "code.s", tmp_path / "code.so"
        source.write_text("\n".join([*lines, ""]))
        options = ["-shared", "-nostdlib", "-Wl,--eh-frame-hdr", *options, source]
        if cpu == platform.machine():
            return Disassembly(Binary.open(compile_program(output, *options)))
        if not find_spec("ziglang"):
            pytest.skip(f"assembling for {cpu} needs: pip install ziglang")
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{cpu}-linux-none"]
        return Disassembly(Binary.open(compile_program(output, *options, compiler=compiler)))

    return assemble


def at(code, label):
    return code.binary.file_offset(code.binary.address_of(label))


ENTRIES = {
    "a push": (X86, "mov eax, 1; site: push rbx; pop rbx; ret", 0, True),
    "past endbr64": (X86, "endbr64; site: xor eax, eax; ret", 0, False),
    "a jump below a frame": (
        X86,
        "sub rsp, 24; mov [rsp+8], rsi; site: je 1f; 1: add rsp, 24; ret",
        24,
        True,
    ),
    "the argument is changed": (X86, "site: mov dil, 1; push rbx; pop rbx; ret", 0, False),
    "another argument is changed": (X86, "mov esi, 1; site: push rbx; pop rbx; ret", 0, True),
    "memory is changed": (X86, "site: mov dword ptr [rdi], 0; push rbx; pop rbx; ret", 0, False),
    "an unknown effect": (X86, "site: xchg rax, rdi; push rbx; pop rbx; ret", 0, False),
    "a loop": (X86, "site: mov eax, [rdi]; 1: test eax, eax; je 2f; dec eax; jmp 1b; 2: ret", 0, False),
    "not a call": (X86, "site: sub rsp, 8; call 1f; 1: add rsp, 8; ret", 0, False),
    "past a refused prefix": (X86, ".byte 0x2e; mov eax, eax; site: xor eax, eax; ret", 0, False),
    "a branch below a frame": (
        ARM,
        "stp x29, x30, [sp, #-32]!; sub sp, sp, #16; site: cbz x0, 1f; 1: ret",
        48,
        True,
    ),
    "past bti and paciasp": (ARM, "hint #34; hint #25; site: mov w0, #0; ret", 0, False),
    "a load into the argument": (ARM, "site: ldp x3, x0, [x1]; cbz x0, 1f; 1: ret", 0, False),
    "the link register is changed": (ARM, "site: mov x30, x1; cbz x0, 1f; 1: ret", 0, False),
    "an exclusive load": (
        ARM,
        "site: mov w2, #1; ldaxr w1, [x0]; cbz w1, 1f; stxr w3, w2, [x0]; 1: ret",
        0,
        False,
    ),
    "a store": (ARM, "site: str wzr, [x0, #8]; cbz x0, 1f; 1: ret", 0, False),
}


@pytest.mark.parametrize(("cpu", "body", "pushed", "emulated"), ENTRIES.values(), ids=ENTRIES)
def test_the_entry_site_is_the_cheapest_that_is_sound(assemble, cpu, body, pushed, emulated):
    code = assemble(cpu, f=body)
    (probe,) = probe_function(code, ProbedFunction(code.required("f"), Op.MUTEX_LOCK))
    assert (probe.offset, probe.pushed, probe.emulated) == (at(code, "site"), pushed, emulated)


def test_a_loop_through_a_cold_fragment_is_seen(assemble):
    code = assemble(
        X86, f="site: mov eax, [rdi]; .Lagain: test eax, eax; jne .Lcold; ret", cold="jmp .Lagain"
    )
    (probe,) = probe_function(code, ProbedFunction(code.required("f"), Op.MUTEX_LOCK))
    assert probe.offset == at(code, "site")


def test_an_op_that_reads_two_arguments_keeps_both(assemble):
    code = assemble(X86, f="site: mov esi, 1; push rbx; pop rbx; ret")
    (probe,) = probe_function(code, ProbedFunction(code.required("f"), Op.COND_WAIT))
    assert probe.offset == at(code, "site")


RETURNS = {
    X86: {
        "f": "je .Lcold; js tail@PLT; lea rdx, [rip + 1f]; add rax, rdx; notrack jmp rax; 1: a: ret;"
        "d: jmp PyBool_FromLong@PLT; e: jmp [rip + PyBool_FromLong@GOTPCREL]",
        "cold": "jne 1b; b: rep ret",
        "tail": "c: ret",
    },
    ARM: {
        "f": "cbz x0, .Lcold; cbz x1, 1f; b tail; 1: adr x2, 2f; add x1, x2, w1, sxtb #2; br x1; 2: a: ret;"
        "d: b PyBool_FromLong; adrp x1, :got:PyBool_FromLong; ldr x1, [x1, :got_lo12:PyBool_FromLong];"
        "mov x16, x1; e: br x16",
        "cold": "cbz x3, 2b; b: ret",
        "tail": "c: ret",
    },
}


@pytest.mark.parametrize(("cpu", "options"), [(X86, []), (X86, ["-Wl,-z,ibtplt"]), (ARM, [])])
def test_returns_are_found_through_fragments_tail_calls_and_tables(assemble, cpu, options):
    if options and cpu != platform.machine():
        pytest.skip("needs the GNU linker")
    code = assemble(cpu, *options, **RETURNS[cpu], unrelated="ret")
    found = {probe.offset: probe.hint for probe in result_probes(code, code.required("f"))}
    assert found == {at(code, label): Hint.NONE if label in "abc" else Hint.IN_ARGUMENT for label in "abcde"}


@pytest.mark.parametrize(
    ("cpu", "body", "reason"),
    [
        (X86, "push rbx; pop rbx; mov rax, [rdi]; jmp rax", "can't be followed"),
        (X86, "jmp elsewhere@PLT", "can't be followed"),
        (X86, "push rbx; .byte 0x06; ret", "unknown instruction"),
        (X86, "je 1f + 1; 1: mov eax, 0xc3; ret", "inside an instruction"),
        (X86, "lock inc dword ptr [rdi]; ret", "no instruction"),
        (X86, "1: dec esi; jne 1b; ret", "no instruction"),
        (ARM, "ldr x1, [x0]; br x1", "can't be followed"),
        (ARM, "mov w1, #0; .inst 0xd65f0bff", "no probe on the `retaa`"),
    ],
)
def test_what_cannot_be_probed_exactly_is_refused_by_name(assemble, cpu, body, reason):
    code = assemble(cpu, f=body)
    with pytest.raises(UnsupportedError, match=rf"code\.so.*{reason}"):
        probe_function(code, ProbedFunction(code.required("f"), Op.MUTEX_TRY, result=True))


@pytest.mark.parametrize("body", ["jmp .Linner", "push rbx; call inner@PLT; pop rbx; ret"])
def test_a_function_that_wraps_another_is_counted_once(assemble, body):
    code = assemble(X86, outer=body, inner="push rbx; pop rbx; ret")
    functions = [ProbedFunction(code.required(name), Op.MUTEX_UNLOCK) for name in ("outer", "inner", "inner")]
    assert [probe.offset for probe in probe_functions(code, functions)] == [at(code, "inner")]


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("lock cmpxchg [rdi], rdx; ret", True),
        ("je 1f; ret; 1: xor edi, edi; ret", False),
        ("call 1f; 1: ret", False),
    ],
)
def test_the_first_argument_counts_as_kept_only_if_nothing_writes_it(assemble, body, kept):
    code = assemble(X86, f=body)
    assert keeps_first_argument(code, code.required("f")) is kept


def test_an_inline_slow_path_of_once_is_probed_apart_from_the_fast_one(assemble):
    code = assemble(
        X86, pthread_once="test byte ptr [rdi], 2; je 1f; ret; nop; 1: a: push rsi; pop rsi; b: ret"
    )
    assert {probe.op: probe.offset for probe in libc.once_probes(code)} == {
        Op.ONCE: at(code, "a"),
        Op.ONCE_DONE: at(code, "b"),
    }


def test_once_is_left_out_if_its_paths_share_a_return(assemble):
    code = assemble(X86, pthread_once="test byte ptr [rdi], 2; je 1f; 2: ret; 1: push rsi; pop rsi; jmp 2b")
    assert libc.once_probes(code) == []


@pytest.mark.parametrize(
    ("cpu", "calls"),
    [
        (
            X86,
            [
                "call .Lcallee",
                "jmp callee@PLT",
                "call [rip + callee@GOTPCREL]",
                ".byte 0xb0, 0xe8; .long 0x90909090",
            ],
        ),
        (ARM, ["bl .Lcallee", "b callee", "bl callee", "nop"]),
    ],
)
def test_callers_are_found_directly_and_through_the_plt(assemble, cpu, calls):
    code = assemble(cpu, callee="ret", **dict(zip("abcd", calls, strict=True)))
    assert code.callers("callee") == {code.required(name) for name in "abc"}
