"""Fuzzes the trace reader: python -m tests.fuzz.fuzz_trace -max_total_time=60

Checksums would stop nearly every mutation, so most inputs are edits to a trace's inflated parts.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gilscope"]):
    from gilscope.tracefile import chunks
    from gilscope.tracefile.reader import open_trace

    from gilscope.base.errors import TraceFileError

from gilscope.base.compression import zstd
from tests.tracefile import made_up

GOOD = made_up.small_trace()
CHUNKS = [
    (piece[4:8], [zstd.decompress(stored) for stored, _ in chunks._split(piece[chunks.HEAD_SIZE :])])
    for piece in made_up.split(GOOD)[1:]
]


def edit(source, data):
    start = source.ConsumeIntInRange(0, len(data))
    new = source.ConsumeBytes(source.ConsumeIntInRange(0, 12))
    return (
        data[:start] + new + data[start + (len(new) if source.ConsumeBool() else source.ConsumeUInt(1) % 8) :]
    )


def build(source):
    if source.ConsumeIntInRange(0, 7) == 0:
        return edit(source, edit(source, GOOD))
    entries = [(type, list(parts)) for type, parts in CHUNKS]
    if source.ConsumeBool():  # as a flight recorder writes it
        entries[0][1][0] = entries[0][1][0][:-1] + b',"kept_from":2500}'
        entries[3][1][0] = entries[3][1][0].replace(b'"carried":false', b'"carried":true')
    while source.remaining_bytes():
        type, parts = source.PickValueInList(entries)
        number = 0 if source.ConsumeBool() else source.ConsumeIntInRange(0, len(parts) - 1)
        parts[number] = edit(source, parts[number])
        if source.ConsumeIntInRange(0, 15) == 15:
            entries.insert(source.ConsumeIntInRange(0, len(entries)), (type, list(parts)))
    return made_up.forge([type, b"".join(map(made_up.part, parts)), []] for type, parts in entries)


def main():
    with tempfile.NamedTemporaryFile() as file:

        def run(data):
            Path(file.name).write_bytes(build(atheris.FuzzedDataProvider(data)))
            with suppress(TraceFileError):
                made_up.check_sound(open_trace(file.name))

        atheris.Setup([*sys.argv, "-max_len=48", "-len_control=0"], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
