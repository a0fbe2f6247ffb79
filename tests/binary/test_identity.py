"""The build id and the debuglink, which pyelftools parses for us from files that may be hostile."""

import struct
import subprocess
import sys
import time
import tracemalloc
import zlib

import pytest
from gilscope.tracer.binary.elf import Binary
from gilscope.tracer.binary.identity import read_debug_link

from tests.binary.targets import library

BUILD_ID = "0123456789abcdef"
NOTE, LINK = ".note.gnu.build-id", ".gnu_debuglink"
HUGE_BYTES = 32 << 20


@pytest.fixture
def linked(tmp_path):
    path = library(tmp_path / "a.so", "int one(void) { return 1; }", f"-Wl,--build-id=0x{BUILD_ID}")
    (tmp_path / "a.debug").write_bytes(b"symbols")
    subprocess.run(["objcopy", f"--add-gnu-debuglink={tmp_path}/a.debug", path], check=True)
    return path


def with_section(path, name, content):
    """Returns a copy of a binary in which this section's header points to other content."""
    headers, data = Binary.open(path).headers, bytearray(path.read_bytes())
    at = int.from_bytes(data[40:48], "little") + 64 * headers.sections.index(headers.section(name))
    struct.pack_into("<QQ", data, at + 24, len(data), len(content))
    path.with_name("changed.so").write_bytes(data + content)
    return Binary.open(path.with_name("changed.so"))


def test_both_are_read_as_the_tools_wrote_them(linked):
    binary = Binary.open(linked)
    assert (binary.build_id, read_debug_link(binary.headers)) == (
        BUILD_ID,
        ("a.debug", zlib.crc32(b"symbols")),
    )


def test_a_binary_without_section_headers_has_its_build_id_in_a_segment(linked):
    data = bytearray(linked.read_bytes())
    data[60:64] = bytes(4)
    linked.write_bytes(data)
    binary = Binary.open(linked)
    assert (binary.headers.sections, binary.build_id) == ([], BUILD_ID)


@pytest.mark.parametrize(
    ("start", "filler"),
    [
        (b"", b"\0"),
        (struct.pack("<3I4s", 4, 0xFFFFFFFF, 3, b"GNU"), b"x"),
        (struct.pack("<3I", 0xFFFFFFFF, 4, 3), b"x"),
        (struct.pack("<3I4s", 4, 4, 3, b"GNU!"), b"x"),
    ],
    ids=["millions-of-notes", "huge-value", "huge-name", "unended-name"],
)
def test_hostile_notes_cost_little_and_spoil_no_others(linked, start, filler):
    assert Binary.open(linked).build_id  # so that the import is not counted
    binary = with_section(linked, NOTE, start + filler * HUGE_BYTES)
    began = time.thread_time()
    tracemalloc.start()
    try:
        assert binary.build_id == BUILD_ID  # from the segment
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    assert time.thread_time() - began < 5


@pytest.mark.parametrize(
    "content",
    [b"x" * (1 << 20), b"abc\0", b"../\0crc!", b"\0\0\0\0crc!"],
    ids=["endless", "cut", "path", "empty"],
)
def test_a_malformed_debuglink_is_none(linked, content):
    assert read_debug_link(with_section(linked, LINK, content).headers) is None


def test_pyelftools_is_not_imported_until_it_is_needed():
    program = """if True:
        import sys
        import gilscope.cli, gilscope.session
        from gilscope.tracer.binary.elf import Binary
        binary = Binary.open(sys.executable)
        binary.soname, binary.address_of("main")
        assert "elftools" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)
