"""A compressed or archived trace gets the command that unpacks it, and that command works."""

import bz2
import gzip
import lzma
import shutil
import subprocess
from pathlib import Path

import pytest
from gilscope.tracefile.reader import open_trace

from gilscope.base.compression import zstd
from gilscope.base.errors import TraceFileError
from tests.tracefile import made_up

GOOD = made_up.small_trace()
COMPRESSORS = {"gzip": gzip, "zstd": zstd, "xz": lzma, "bzip2": bz2}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow_the_advice(path, cause):
    with pytest.raises(TraceFileError, match=cause) as caught:
        open_trace(path)
    command = caught.value.remedy.split(": ", 1)[1]
    if not shutil.which(program := command.split()[0]):
        pytest.skip(f"{program} is not installed")
    subprocess.run(command, shell=True, check=True, capture_output=True)


@pytest.mark.parametrize("program", COMPRESSORS)
@pytest.mark.parametrize(
    ("name", "unpacked"),
    [
        ("run.gilscope.z", "run.gilscope"),
        ("run.gilscope", "run-1.gilscope"),
        ("-it's a $run", "-it's a $run.gilscope"),
    ],
)
def test_a_compressed_trace(program, name, unpacked):
    packed = COMPRESSORS[program].compress(GOOD)
    Path(name).write_bytes(packed)
    follow_the_advice(name, f"is compressed with {program}")
    assert (Path(unpacked).read_bytes(), Path(name).read_bytes()) == (GOOD, packed)


@pytest.mark.parametrize(
    ("form", "cause"),
    [("zip", "is a zip archive"), ("tar", "is a tar archive"), ("gztar", "with gzip"), ("xztar", "with xz")],
)
def test_a_trace_in_an_archive(form, cause):
    trace = Path("run.gilscope")
    trace.write_bytes(GOOD)
    archive = shutil.make_archive("my traces", form, base_dir=trace.name)
    trace.unlink()
    follow_the_advice(archive, cause)
    assert trace.read_bytes() == GOOD
