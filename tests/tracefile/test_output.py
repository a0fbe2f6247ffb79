"""Files are made safely as root, and a full disk loses nothing that was written."""

import os
import resource
import stat
import subprocess
import sys

import pytest
from gilscope.tracefile.reader import open_trace
from gilscope.tracefile.writer import TraceWriter

from gilscope.base import output, sudo
from gilscope.base.errors import TraceFileError
from tests.tracefile import made_up

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")


@pytest.fixture(autouse=True)
def in_a_folder_without_sudo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SUDO_UID", raising=False)


@pytest.fixture
def precious(tmp_path):
    path = tmp_path / "safe" / "precious"
    path.parent.mkdir()
    path.write_text("precious")
    yield path
    assert path.read_text() == "precious"
    assert list(path.parent.iterdir()) == [path]


def test_an_existing_file_is_not_overwritten(precious):
    with pytest.raises(TraceFileError, match="already exists"):
        output.create(precious)


def test_overwriting_does_not_reach_through_a_hard_link(precious, tmp_path):
    (tmp_path / "out").hardlink_to(precious)
    with output.create("out", overwrite=True) as file:
        file.write(b"new")
    assert (tmp_path / "out").read_text() == "new"


@as_root
@pytest.mark.parametrize("path", ["file", "folder/new", "folder/precious", "dangling", "mine"])
def test_another_users_symlink_is_not_followed(precious, tmp_path, path):
    for name, target in {
        "file": precious,
        "folder": precious.parent,
        "dangling": precious.parent / "x",
    }.items():
        (tmp_path / name).symlink_to(target)
        os.lchown(name, 4242, 4242)
    (tmp_path / "mine").symlink_to("file")
    with pytest.raises(TraceFileError, match="symbolic link"):
        output.create(path, overwrite=True)
    with pytest.raises(TraceFileError, match="symbolic link"):
        output.make_folder(f"{path}/below")


@as_root
def test_another_users_pipe_is_not_written_to():
    os.mkfifo("pipe")
    os.chown("pipe", 4242, 4242)
    with pytest.raises(TraceFileError, match="another user's pipe"):
        output.create("pipe")


def test_ones_own_symlinks_are_followed(tmp_path):
    output.make_folder("a/b/")
    output.make_folder(tmp_path / "a")
    (tmp_path / "folder").symlink_to(tmp_path / "a/b")
    (tmp_path / "a/link").symlink_to("b/out")
    output.create("folder/../link").close()
    assert (tmp_path / "a/b/out").is_file()


@as_root
def test_under_sudo_files_and_new_folders_are_the_callers(tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_UID", "4242")
    monkeypatch.setenv("SUDO_GID", "4343")
    output.make_folder("a/b")
    output.create("a/b/trace").close()
    output.create("a/plot", mode=0o644).close()
    found = [(tmp_path / name).stat() for name in ("a/b/trace", "a/plot", "a", "a/b")]
    assert {(each.st_uid, each.st_gid) for each in found} == {sudo.invoking_user()} == {(4242, 4343)}
    assert [stat.S_IMODE(each.st_mode) for each in found[:2]] == [0o600, 0o644]
    assert tmp_path.stat().st_uid == 0


@pytest.mark.parametrize("path", ["", ".", "absent/x", "file/x", "file/", "loop", "a\0b", "x" * 300])
def test_a_bad_path_gets_a_remedy_and_leaks_no_descriptor(tmp_path, path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    before = {entry.name for entry in os.scandir("/proc/self/fd")}
    with pytest.raises(TraceFileError) as caught:
        output.create(path, overwrite=True)
    assert caught.value.remedy
    assert len(list(os.scandir("/proc/self/fd"))) <= len(before)


def test_dev_stdout_is_the_standard_output_be_it_a_pipe_or_a_file(tmp_path):
    program = "from gilscope.base.output import create; create('/dev/stdout').write(b'hello')"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"hello"
    (tmp_path / "log").write_text("before ")
    with (tmp_path / "log").open("a") as log:
        subprocess.run([sys.executable, "-c", program], stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "before hello"


@pytest.mark.parametrize("keep_last", [None, 10**9])
def test_a_full_disk_is_told_and_keeps_what_was_written(keep_last):
    events = made_up.busy_events(20_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with output.create("trace") as file:
        writer = TraceWriter(file, made_up.HEADER, keep_last)
        writer.add_events(events[:10_000])
        writer.flush()
        writer.add_events(events[10_000:])
        resource.setrlimit(resource.RLIMIT_FSIZE, (file.tell() + 1000, limits[1]))
        try:
            with pytest.raises(TraceFileError, match=r"too large.*kept.\nRaise the limit"):
                writer.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        writer.close(made_up.END)
    trace = open_trace("trace")
    assert (trace.event_count, trace.complete) == (10_000, False)
