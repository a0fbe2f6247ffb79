"""The reader of BPF ring buffers, on real rings that a small BPF program fills with numbered records."""

import ctypes
import mmap
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from gilscope.tracer.sources.ebpf import syscalls
from gilscope.tracer.sources.ebpf.ring import BpfRing

pytestmark = [pytest.mark.live, pytest.mark.core]

MAP_CREATE, PROG_LOAD, TEST_RUN, RINGBUF = 0, 5, 10, 27
RESERVE, SUBMIT, DISCARD, READ_CLOCK = 131, 132, 133, 5
WORDS = 4
RECORD = np.dtype([("words", "u8", WORDS)])


def instruction(code, target=0, source=0, offset=0, number=0):
    return struct.pack("=BBhi", code, source << 4 | target, offset, number)


def load_writer(ring, size, finish, dawdle):
    """Loads a program that fills a record with its argument, and returns 1 if there was room."""
    move, copy, call, leave = 0xB7, 0xBF, 0x85, 0x95
    fill = [instruction(copy, 7, 0), *[instruction(call, number=READ_CLOCK)] * dawdle]
    fill += [instruction(0x7B, 7, 6, at) for at in range(0, size - 7, 8)]  # store a word
    fill += [instruction(copy, 1, 7), instruction(move, 2), instruction(call, number=finish)]
    fill += [instruction(move, 0, number=1)]
    code = [
        instruction(0x79, 6, 1),  # load the argument
        instruction(0x18, 1, 1, number=ring) + instruction(0),  # load the map
        *(instruction(move, 2, number=size), instruction(move, 3), instruction(call, number=RESERVE)),
        instruction(0x15, offset=len(fill)),  # jump if there is no room
        *fill,
        instruction(leave),
    ]
    text, licence = ctypes.create_string_buffer(b"".join(code)), ctypes.create_string_buffer(b"Dual MIT/GPL")
    addresses = ctypes.addressof(text), ctypes.addressof(licence)
    return syscalls._bpf(PROG_LOAD, "IIQQ", syscalls.RAW_TRACEPOINT_PROGRAM, len(text) // 8, *addresses)


@pytest.fixture
def ring():
    size = 4 * mmap.PAGESIZE
    fd = syscalls._bpf(MAP_CREATE, "IIII", RINGBUF, 0, 0, size)
    with closing(BpfRing(fd, size)) as ring:
        yield ring
    os.close(fd)


@pytest.fixture
def writer(ring):
    def make(size=RECORD.itemsize, finish=SUBMIT, dawdle=0):
        stack.callback(os.close, program := load_writer(ring.fd, size, finish, dawdle))

        def write(number):
            argument = ctypes.c_uint64(number)
            fields = struct.pack("=I36xI4xQ", program, 8, ctypes.addressof(argument))
            run = ctypes.create_string_buffer(fields, 128)
            syscalls._call("bpf", ctypes.c_long(TEST_RUN), run, ctypes.c_long(len(run)))
            return struct.unpack_from("=4xI", run)[0] == 1

        return write

    with ExitStack() as stack:
        yield make


def in_bulk(ring):
    return ring.drain_fixed(RECORD)["words"].tolist()


def one_by_one(ring):
    return [list(struct.unpack(f"={WORDS}Q", raw)) for raw in ring.drain()]


@pytest.mark.parametrize("drain", [in_bulk, one_by_one])
def test_a_full_ring_is_read_whole_and_in_order_lap_after_lap(ring, writer, drain):
    write, number = writer(), 0
    assert drain(ring) == []
    for _ in range(5):
        first = number
        while write(number):
            number += 1
        assert number - first == (ring.size - 1) // (8 + RECORD.itemsize)
        assert drain(ring) == [[each] * WORDS for each in range(first, number)]
        assert ring.backlog() == 0


def test_records_keep_their_odd_sizes_and_discarded_ones_are_skipped(ring, writer):
    writers = [writer(9), writer(100, DISCARD), writer(1003)]
    for number in range(100):
        assert all(write(number) for write in writers)
        assert [(len(raw), raw[0]) for raw in ring.drain()] == [(9, number), (1003, number)]


def test_a_reader_that_stops_midway_loses_nothing_and_repeats_only_the_record_in_hand(ring, writer):
    assert all(map(writer(), range(200)))
    with closing(ring.drain()) as records:
        assert any(raw[0] == 70 for raw in records)
    assert [words[0] for words in one_by_one(ring)] == list(range(70, 200))


@pytest.mark.parametrize("drain", [in_bulk, one_by_one])
def test_no_record_is_read_before_it_is_finished(ring, writer, drain):
    """The writer dawdles between reserving and filling, so a reader on another CPU meets busy records."""
    write, count, read = writer(dawdle=1000), 3000, []

    def produce():
        for number in range(1, count + 1):
            while not write(number):
                pass

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(produce)
        while not done.done():
            read += drain(ring)
            time.sleep(0.0001)
        done.result()
    assert read + drain(ring) == [[number] * WORDS for number in range(1, count + 1)]
