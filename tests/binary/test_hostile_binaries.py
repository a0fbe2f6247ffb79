import subprocess
import tracemalloc

import pytest
from gilscope.tracer.binary.cfi import row_at
from gilscope.tracer.binary.cpu import X86_64
from gilscope.tracer.binary.demangle import demangle
from gilscope.tracer.binary.dwarf_expression import evaluate
from gilscope.tracer.binary.ehframe import Cie, Fde
from gilscope.tracer.binary.elf import BadBinary, Binary
from gilscope.tracer.stacks.unwind import MAX_FRAMES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.binary.exercise import exercise
from tests.binary.targets import library

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
SOURCE = """int puts(const char *);
static inline __attribute__((always_inline)) int twice(int n) { return puts("a") + puts("b") + n; }
int sized(int n) { return puts(__builtin_alloca(n)) + 1; }
int main(int n) { return twice(n) * sized(n); }"""
EXTREMES = [b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\x80" * 12, b"\0" * 7 + b"\x80"]


@pytest.fixture(
    scope="module", params=[("-g",), ("-gdwarf-4", "-Wl,--no-eh-frame-hdr,--hash-style=sysv"), ("-g", "-gz")]
)
def sample(request, tmp_path_factory):
    path = library(tmp_path_factory.mktemp("sample") / "sample.so", SOURCE, *request.param)
    subprocess.run(["objcopy", f"--add-gnu-debuglink={__file__}", path], check=True)
    if "-gdwarf-4" in request.param:
        subprocess.run(["objcopy", "-R.debug_aranges", path], check=True)
    data = path.read_bytes()
    parts = [(section.offset, section.size) for section in Binary.open(path).headers.sections if section.size]
    return data, [(0, 64), (64, 560), (len(data) - 2048, 2048), *parts]


def test_the_undamaged_sample_reaches_symbols_lines_and_callers(sample):
    symbols, lines, stacks = exercise(sample[0])
    assert {"main", "sized"} <= {symbol.name for _, symbol in symbols if symbol}
    assert any(lines)
    assert any(len(frames) > 1 for frames, _ in stacks)


@seeded
@given(st.data())
def test_a_damaged_binary_raises_nothing_and_gives_only_sound_answers(sample, choices):
    data = bytearray(sample[0])
    for offset, size in choices.draw(st.lists(st.sampled_from(sample[1]), min_size=1, max_size=6)):
        at = offset + choices.draw(st.integers(0, size - 1))
        damage = choices.draw(st.binary(min_size=1, max_size=4) | st.sampled_from(EXTREMES))
        data[at : at + len(damage)] = damage
    symbols, lines, stacks = exercise(data[: choices.draw(st.none() | st.integers(0, len(data)))])
    assert all(0 <= address - symbol.address < symbol.size for address, symbol in symbols if symbol)
    assert all(each.file and each.line > 0 for line in lines for each in line if each.line is not None)
    assert all(0 < len(frames) <= MAX_FRAMES for frames, _ in stacks)


def test_sections_that_claim_a_terabyte_cost_little_memory(sample):
    data = bytearray(sample[0])
    for header in range(int.from_bytes(data[40:48], "little"), len(data), 64):
        data[header + 32 : header + 40] = (1 << 40).to_bytes(8, "little")
    exercise(sample[0])  # so that imports are not counted
    tracemalloc.start()
    try:
        exercise(data)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@seeded
@given(st.binary(max_size=40))
def test_any_expression_ends_with_a_word_or_nothing(expression):
    value = evaluate(expression, dict.fromkeys(range(17), 5), {5: 7}.__getitem__, 1, 2, 3)
    assert value is None or 0 <= value < 1 << 64


def test_an_expression_that_loops_gives_nothing():
    assert evaluate(b"\x2f\xfd\xff", {}, {}.__getitem__, 1) is None


def test_args_size_is_skipped_and_remembered_state_comes_back():
    cie = Cie(1, -8, 16, 0, False, False, False, bytes([0x0C, 7, 8, 0x90, 1]))
    fde = Fde(
        range(10), cie, bytes([0x41, 0x0E, 32, 0x2E, 0x0E, 0x41, 0x0A, 0x0E, 8, 0x41, 0x0B, 0x41, 0x0B])
    )
    assert [row_at(fde, address, X86_64)[0].offset for address in range(4)] == [8, 32, 8, 32]
    with pytest.raises(BadBinary):
        row_at(fde, 4, X86_64)


@seeded
@given(st.sampled_from(["_Z", "_ZN", "_R"]), st.text("_SINETLDpv0123abh$.\n\0é", max_size=40))
def test_any_name_demangles_to_some_text_and_keeps_answers_in_step(prefix, rest):
    assert demangle(prefix + rest)
    assert demangle.__wrapped__("_Z4nextv") == "next()"
