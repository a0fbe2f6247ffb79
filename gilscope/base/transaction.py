"""Writes several files so that they appear together or not at all, under the rules of output.py."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import TraceFileError
from .hidden_files import hidden_name, link_hidden, open_hidden, rename
from .output import Output, check_replaceable, make_folder, open_if_stream, writing
from .paths import look_up, walk
from .sudo import give_to_invoking_user

if TYPE_CHECKING:
    from _typeshed import StrPath


@dataclass
class _Draft:
    """A new file that waits, under a hidden name in the same folder, to take the name at `path`."""

    path: str
    overwrite: bool
    folder: str  # with `entry`, where the path led at the start
    entry: str
    hidden: str = field(default_factory=hidden_name)
    earlier: str = field(default_factory=hidden_name)  # the name that keeps the file that it replaces
    written: os.stat_result | None = None

    @contextmanager
    def place(self) -> Iterator[tuple[int, str]]:
        """Yields the folder and the name in it. A link that has appeared under that name is not followed."""
        with walk(f"{self.folder}/.") as (folder, _, _):
            yield folder, self.entry

    def put_in_place(self, *, keep_earlier: bool) -> None:
        with writing(self.path), self.place() as (folder, entry):
            if check_replaceable(folder, entry, self.path, self.overwrite) and keep_earlier:
                rename(folder, entry, self.earlier)
            if not self.overwrite:
                # Unlike a rename, a link can't replace a file that has just appeared. FAT has no links.
                with suppress(OSError):
                    os.link(self.hidden, entry, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
                    return
                check_replaceable(folder, entry, self.path, self.overwrite)
            rename(folder, self.hidden, entry)

    def is_in_place(self) -> bool:
        with suppress(OSError, TraceFileError), self.place() as (folder, entry):
            there = look_up(folder, entry)
            return bool(there and self.written and os.path.samestat(there, self.written))
        return False

    def clean_up(self, *, undo: bool) -> None:
        """Removes the hidden names. With `undo`, the path is again what it was before."""
        with suppress(OSError, TraceFileError), self.place() as (folder, entry):
            if look_up(folder, self.hidden):
                os.unlink(self.hidden, dir_fd=folder)
            if not undo:
                os.unlink(self.earlier, dir_fd=folder)
            elif look_up(folder, self.earlier):
                rename(folder, self.earlier, entry)
            elif self.is_in_place():
                os.unlink(entry, dir_fd=folder)


class Transaction:
    """New files that all take their names when the `with` block ends. If it fails, nothing has changed.

    A finished file holds no descriptor, so there may be thousands.
    """

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._new_folders: list[Path] = []

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        # The last rename decides: before it every step can be undone, and after it none needs to be.
        try:
            if failure is None:
                for draft in self._drafts:
                    draft.put_in_place(keep_earlier=draft is not self._drafts[-1])
        finally:
            undo = failure is not None or not all(last.is_in_place() for last in self._drafts[-1:])
            for draft in reversed(self._drafts):
                draft.clean_up(undo=undo)
            for path in reversed(self._new_folders if undo else []):
                with suppress(OSError, TraceFileError), walk(os.fspath(path)) as (folder, entry, _):
                    os.rmdir(entry, dir_fd=folder)  # refused if another program has put files there

    def make_folder(self, path: Path) -> None:
        """Makes a folder and its missing parents, which a failure removes again."""
        self._new_folders += [each for each in (*reversed(path.parents), path) if not os.path.lexists(each)]
        make_folder(path)

    @contextmanager
    def create(self, path: StrPath, *, overwrite: bool = False) -> Iterator[Output]:
        """Yields a new file, as `output.create` does. What goes to a device or a pipe can't be undone."""
        path = os.fspath(path)
        with writing(path), walk(path) as (folder, entry, folder_path):
            draft = _Draft(path=path, overwrite=overwrite, folder=folder_path, entry=entry)
            file = stream = open_if_stream(folder, entry, path)
            if file is None:
                check_replaceable(folder, entry, path, overwrite)
                self._drafts.append(draft)
                file = Output(open_hidden(folder, draft.hidden), path)
        with writing(path), file:  # NFS reports a full disk only at the close
            if not stream:
                give_to_invoking_user(file.fileno(), 0o600)
            yield file
            if not stream:
                with draft.place() as (folder, _):
                    link_hidden(file.fileno(), folder, draft.hidden)
                draft.written = os.fstat(file.fileno())
