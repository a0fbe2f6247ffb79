"""The readers of CPython's memory and tables, on garbage."""

import ctypes
import os
import random

import pytest
from gilscope.tracer.cpython.objects import LimitedMemory
from gilscope.tracer.process.live import LiveMemory

from tests.cpython.hostile import BUILDS, exercise


@pytest.mark.parametrize("build", range(len(BUILDS)))
def test_no_memory_makes_a_reader_raise_or_pass_its_bounds(build):
    generator = random.Random(build)
    for _ in range(25):
        exercise(bytes([build]) + generator.randbytes(generator.choice([2, 6, 24, 600])))


def test_reading_ends_at_its_limit():
    text = ctypes.create_string_buffer(b"x" * 1000)
    with LiveMemory(os.getpid()) as memory:
        limited = LimitedMemory(memory, 2500)
        assert [len(limited.read_upto(ctypes.addressof(text), 1000)) for _ in range(4)] == [1000, 1000, 0, 0]
