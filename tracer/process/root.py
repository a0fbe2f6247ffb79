"""Opens files by the paths that a process uses, which differ from ours in a container or a chroot."""

from __future__ import annotations

import os

from ...base.linux import O_PATH
from ..binary.files import Descriptor, open_within


class Root:
    """A process's root and working folder, as last seen."""

    def __init__(
        self, folder: Descriptor, prefix: str = "", cwd: str = "/", mounts: Descriptor | None = None
    ) -> None:
        self._folder = folder
        self._mounts = mounts  # a namespace's mounts come apart with its last process, unless it is held
        self._prefix = prefix  # under chroot, /proc shows paths from our root, and not from the process's
        self._cwd = self.inside(cwd)

    @classmethod
    def own(cls) -> Root:
        """Returns gilscope's own root and working folder."""
        return cls(Descriptor(os.open("/", O_PATH)), cwd=link_target("/proc/self/cwd"))

    def moved_to(self, folder: Descriptor, prefix: str, cwd: str, mounts: Descriptor) -> Root:
        """Returns the Root of these, with our descriptors if they are the same: a job has few to spare."""
        ours = self._mounts
        same_view = ours and prefix == self._prefix and os.path.sameopenfile(mounts.fd, ours.fd)
        if same_view and os.path.sameopenfile(folder.fd, self._folder.fd):
            return Root(self._folder, prefix, cwd, ours)
        return Root(folder, prefix, cwd, mounts)

    def inside(self, shown: str) -> str:
        """Returns the process's own name for a path that /proc shows."""
        return shown[len(self._prefix) :] if f"{shown}/".startswith(f"{self._prefix}/") else shown

    def open(self, path: str) -> int:
        """Opens a regular file as the process would, or raises OSError. The caller closes it."""
        return open_within(self._folder.fd, path if path.startswith("/") else f"{self._cwd}/{path}")

    def path_of(self, fd: int) -> str:
        """Returns the process's name for a file that gilscope has open."""
        return self.inside(link_target(f"/proc/self/fd/{fd}"))


def link_target(link: str, folder: int | None = None) -> str:
    """Returns where a link in /proc points, without the mark of a deleted file."""
    return os.readlink(link, dir_fd=folder).removesuffix(" (deleted)")
