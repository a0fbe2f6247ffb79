"""Lines and handlers, against what each interpreter says of its own code."""

import json
import subprocess

import pytest
from gilscope.tracer.cpython.code_tables import handler_depth, line_of
from gilscope.tracer.cpython.frames import Code

from tests.pythons import BUILDS, python_for

TELL = r"""
import dis, json, sys, threading

def walk(code):
    yield code
    for constant in code.co_consts:
        if hasattr(constant, "co_code"):
            yield from walk(constant)

def describe(code):
    if hasattr(code, "co_lines"):
        lines = [(at, line) for start, end, line in code.co_lines() for at in range(start, end, 2)]
    else:
        lines = list(dis.findlinestarts(code))
    entries = getattr(dis.Bytecode(code), "exception_entries", ())
    depths = [(at, entry.depth) for entry in entries for at in (entry.start, entry.end - 2)]
    table = code.co_linetable if sys.version_info >= (3, 10) else code.co_lnotab
    return code.co_firstlineno, table.hex(), lines, getattr(code, "co_exceptiontable", b"").hex(), depths

far = "\nfor x in y:" + "\n" * 700 + " z = [" + "x + 1, " * 200 + "]\n"
code = compile(open(threading.__file__).read() + far, "", "exec")
json.dump([sys.version_info[1], [describe(each) for each in walk(code)]], sys.stdout)
"""


@pytest.mark.parametrize("name", BUILDS)
def test_every_instruction_of_a_large_module_has_its_line_and_its_handler(name):
    minor, codes = json.loads(subprocess.check_output([python_for(name), "-c", TELL]))
    assert len(codes) > 90
    for first_line, table, lines, handlers, depths in codes:
        code = Code("", "", first_line, bytes.fromhex(table))
        ours = [line_of(code, at // 2 if minor == 10 else at, minor) for at, _ in lines]
        assert ours == [line or None for _, line in lines]
        assert [[at, handler_depth(bytes.fromhex(handlers), at)] for at, _ in depths] == depths


def test_an_instruction_beyond_a_cut_table_has_no_line():
    assert line_of(Code("", "", 7, b"\x80\x00\x80"), 0, 11) == 7
    assert line_of(Code("", "", 7, b"\x80\x00\x80"), 2, 11) is None
