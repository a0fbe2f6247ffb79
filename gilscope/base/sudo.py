"""The user who called sudo, who should own what gilscope makes and run what it launches."""

from __future__ import annotations

import os
from contextlib import suppress


def invoking_user() -> tuple[int, int] | None:
    """Returns the uid and gid of the user who called sudo, if that is how this process came to be root."""
    try:
        uid, gid = int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"])
    except (KeyError, ValueError):
        return None
    valid = 0 < uid < 0xFFFFFFFF and 0 <= gid < 0xFFFFFFFF
    return (uid, gid) if valid and os.geteuid() == 0 else None


def has_trusted_owner(found: os.stat_result) -> bool:
    """Returns whether a file belongs to root, to this process's user, or to the one who called sudo."""
    user = invoking_user()
    return found.st_uid in (0, os.geteuid()) or (user is not None and found.st_uid == user[0])


def give_to_invoking_user(fd: int, mode: int | None) -> None:
    """Sets a new file's mode, if one is given, and makes the user who called sudo its owner."""
    # FAT and some network file systems have no owners or modes to set.
    if mode is not None:
        with suppress(OSError):
            os.fchmod(fd, mode)
    if user := invoking_user():
        with suppress(OSError):
            os.fchown(fd, *user)
