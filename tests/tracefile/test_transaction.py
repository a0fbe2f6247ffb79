"""The files of a Transaction appear together or not at all, with the same care as any other output."""

import os
import resource
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from gilscope.tracefile.reader import open_trace
from gilscope.tracefile.writer import save

from gilscope.base.errors import TraceFileError
from gilscope.base.transaction import Transaction
from tests.tracefile import made_up

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")


@pytest.fixture(autouse=True)
def in_a_folder_without_sudo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SUDO_UID", raising=False)


def contents():
    return {str(path): path.is_file() and path.read_text() for path in Path().rglob("*")}


def write(files, *names, overwrite=True):
    for name in names:
        files.make_folder(Path(name).parent)
        with files.create(name, overwrite=overwrite) as file:
            file.write(b"new")


def test_nothing_changes_until_the_end_and_no_hard_link_is_written_through():
    Path("other").write_text("old")
    Path("a").hardlink_to("other")
    with Transaction() as files:
        write(files, "a", "sub/b")
        assert (Path("a").read_text(), Path("sub/b").exists()) == ("old", False)
    assert contents() == {"other": "old", "a": "new", "sub": False, "sub/b": "new"}
    assert stat.S_IMODE(Path("a").stat().st_mode) == 0o600


def test_a_late_obstacle_undoes_the_files_that_were_already_in_place():
    Path("a").write_text("old")
    with pytest.raises(TraceFileError, match="c is a folder"), Transaction() as files:
        write(files, "a", "new/sub/b", "c", "d")
        Path("c").mkdir()
    assert contents() == {"a": "old", "c": False}


def test_a_file_that_appears_meanwhile_is_not_replaced_without_leave():
    with pytest.raises(TraceFileError, match="already exists"), Transaction() as files:
        write(files, "a", overwrite=False)
        Path("a").write_text("theirs")
    assert contents() == {"a": "theirs"}


def test_sigkill_in_the_middle_of_a_file_leaves_nothing():
    try:
        os.close(os.open(".", os.O_WRONLY | os.O_TMPFILE))
    except OSError:
        pytest.skip("this file system has no nameless files")
    Path("a").write_text("old")
    program = """
import os
from gilscope.base.transaction import Transaction
with Transaction() as files, files.create("a", overwrite=True) as file:
    file.write(b"half")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert contents() == {"a": "old"}


def test_our_own_link_is_followed_and_a_pipe_is_written_as_it_is():
    Path("sub").mkdir()
    Path("link").symlink_to("sub/link")
    Path("sub/link").symlink_to("../sub/a")
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as pipe:
        with os.fdopen(writer, "wb"), Transaction() as files:
            write(files, "link", f"/dev/fd/{writer}")
        assert pipe.read() == b"new"
    assert (Path("link").is_symlink(), Path("sub/a").read_text()) == (True, "new")


@as_root
def test_another_users_link_is_never_followed_even_if_it_appears_late():
    Path("precious").write_text("precious")
    with Transaction() as files:
        write(files, "late")
        for name in ("late", "early"):
            Path(name).symlink_to("precious")
            os.lchown(name, 4242, 4242)
    with pytest.raises(TraceFileError, match="symbolic link"), Transaction() as files:
        write(files, "early")
    assert contents() == {"late": "new", "early": "precious", "precious": "precious"}


@as_root
def test_under_sudo_the_files_and_folders_are_the_callers(monkeypatch):
    monkeypatch.setenv("SUDO_UID", "4242")
    monkeypatch.setenv("SUDO_GID", "4243")
    with Transaction() as files:
        write(files, "sub/a")
    assert [(path.stat().st_uid, path.stat().st_gid) for path in Path().rglob("*")] == [(4242, 4243)] * 2


def test_a_dump_that_cannot_be_saved_keeps_the_earlier_file(tmp_path_factory):
    source = tmp_path_factory.mktemp("source") / "trace"
    source.write_bytes(made_up.small_trace())
    Path("a").write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (source.stat().st_size // 4, before[1]))
    try:
        with pytest.raises(TraceFileError, match="Nothing was saved"):
            save(open_trace(source), "a", overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert contents() == {"a": "old"}
