"""Runs as a helper process that sets and removes uprobes for the recorder.

Either change reads the target's page with get_user_pages, which fails once SIGKILL is pending. The kernel
then gives up ("failed to unregister, leaking uprobe"), and the breakpoint stays for the target's life. So the
process that people kill only holds the links: closing them at its exit is safe. This one ends with it.

It stays the recorder's child. An orphan would go to PID 1, which in a shared PID namespace is the target.
"""

from __future__ import annotations

import errno
import json
import os
import socket
import threading
from array import array
from contextlib import suppress
from typing import Any

from . import syscalls

MAX_FDS_IN_MESSAGE = 250  # in one message; the kernel's SCM_MAX_FD is 253


def send(channel: socket.socket, message: object, fds: list[int]) -> None:
    """Sends a message with descriptors. socket.send_fds and recv_fds won't do: they ignore their flags."""
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds)
    channel.sendmsg([json.dumps(message).encode()], [rights], socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """Returns a message and its descriptors. The message is None once the other side is done."""
    data, rights, flags, _ = channel.recvmsg(
        1 << 16, socket.CMSG_SPACE(4 * MAX_FDS_IN_MESSAGE), socket.MSG_CMSG_CLOEXEC
    )
    fds = [fd for _, _, raw in rights for fd in array("i", raw)]
    if flags & socket.MSG_CTRUNC:
        for fd in fds:
            os.close(fd)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return json.loads(data) if data else None, fds


def _attach(
    links: list[int], program: int, binary: int, pmu: int | None, tid: int, probes: list[list[int]]
) -> None:
    path = f"/proc/self/fd/{binary}"  # the file that is mapped, whatever has its name now
    if pmu is None:
        offsets, cookies = map(list, zip(*probes, strict=True))
        links.append(syscalls.attach_uprobes(program, path, tid, offsets, cookies))
        return
    for offset, cookie in probes:
        event = syscalls.open_perf_event(pmu, tid, -1, path=path, offset=offset)
        try:
            links.append(syscalls.attach_to_perf_event(program, event, cookie))
        finally:
            os.close(event)  # the link keeps it


def _close_side_by_side(links: list[int]) -> None:
    """Closes each link in a thread of its own, since one waits about 90 ms for the kernel's grace periods."""
    for link in links:
        try:
            threading.Thread(target=os.close, args=(link,)).start()
        except RuntimeError:  # no more threads may be made
            os.close(link)
    links.clear()


def serve(fd: int) -> None:
    """Serves the requests of uprobes.UprobeHelper, until the recorder closes its end."""
    channel = socket.socket(fileno=fd)
    handed: list[int] = []
    with suppress(OSError):
        while (received := receive(channel))[0]:
            (request, *arguments), fds = received
            if request == "take":
                handed += fds
            elif request == "close":  # the recorder has let go of its own copies
                _close_side_by_side(handed)
            else:
                links: list[int] = []
                try:
                    _attach(links, fds[0], fds[1], *arguments)
                except OSError as error:
                    _close_side_by_side(links)
                    send(channel, error.errno, [])
                else:
                    send(channel, 0, links)
                for each in fds + links:
                    os.close(each)
    _close_side_by_side(handed)
