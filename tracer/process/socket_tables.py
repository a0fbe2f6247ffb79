"""Asks the kernel which sockets there are and which is connected to which. It touches none of them."""

from __future__ import annotations

import ctypes
import os
import re
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from .host import Socket, SocketTable

_SYN_SENT, _LISTEN = 2, 10
_TCP_ROW = re.compile(r"^ *\d+: (\w+):(\w+) (\w+):(\w+) (\w+)(?: +\S+){5} +(\d+)", re.M)

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_DUMP_REQUEST = 0x301  # NLM_F_REQUEST | NLM_F_DUMP
_NAME, _PEER, _PENDING = 0, 2, 3  # UNIX_DIAG_NAME, _PEER and _ICONS. Bit N of a request asks for N.
_CLONE_NEWNET = 0x40000000
_REPLY_TIMEOUT_S = 1
_MAX_REPLY_BYTES = 1 << 16
_MESSAGE = struct.Struct("<IH10x")  # struct nlmsghdr: length, type
_ATTRIBUTE = struct.Struct("<HH")  # struct nlattr: length, type
_UNIX_ROW = struct.Struct("<2xBxI8x")  # struct unix_diag_msg: state, inode


def tcp_sockets(text: str) -> SocketTable:
    """Returns the sockets in the text of /proc/net/tcp and tcp6."""
    rows = [
        (_tcp_address(host, port), _tcp_address(far_host, far_port), int(state, 16), int(inode))
        for host, port, far_host, far_port, state, inode in _TCP_ROW.findall(text)
    ]
    ends = {(address, remote): inode for address, remote, _, inode in rows}
    listeners = defaultdict(list)
    for address, _, state, inode in rows:
        if state == _LISTEN:
            listeners[address].append(inode)
    own_hosts = {address.rpartition(":")[0] for address, _ in ends}

    def listeners_for(address: str) -> list[int]:
        host, _, port = address.rpartition(":")
        if host not in own_hosts:
            return []
        fitting = address, *([] if ":" in host else [f"0.0.0.0:{port}"]), f"[::]:{port}"
        return next(filter(None, map(listeners.get, fitting)), [])

    def peers(address: str, remote: str, state: int) -> tuple[int, ...]:
        peer = ends.get((remote, address))  # 0 for an end that no process has yet
        if peer == 0 or state == _SYN_SENT:
            return tuple(listeners_for(remote))
        return (peer,) if peer else ()

    by_inode = {
        inode: Socket(
            address=address,
            remote=remote,
            listening=state == _LISTEN,
            connecting=state == _SYN_SENT,
            accepted=state != _LISTEN and bool(listeners_for(address)),
            peers=peers(address, remote, state),
        )
        for address, remote, state, inode in rows
        if inode
    }
    return SocketTable(by_inode, dict(listeners))


def _tcp_address(host: str, port: str) -> str:
    return f"{_tcp_host(host)}:{int(port, 16)}"


@lru_cache(maxsize=4096)
def _tcp_host(digits: str) -> str:
    """Returns an IP address that the kernel printed as 32-bit words in the CPU's own byte order."""
    host = ip_address(b"".join(bytes.fromhex(word)[::-1] for word in re.findall(".{8}", digits)))
    return str(host.ipv4_mapped or f"[{host}]") if isinstance(host, IPv6Address) else str(host)


def unix_address(path: bytes) -> str:
    """Returns a sun_path as text, with "@" before an abstract name."""
    return (b"@" + path[1:] if path[:1] == b"\0" else path.partition(b"\0")[0]).decode(errors="replace")


def unix_sockets(namespace: str | None) -> SocketTable:
    """Returns the Unix sockets of the network namespace with this file, or of ours. Raises OSError."""
    rows = dict(_unix_rows(namespace))
    addresses = {inode: unix_address(details.get(_NAME, b"")) for inode, (_, details) in rows.items()}
    listeners = defaultdict(list)
    yet_to_accept: dict[int, int] = {}  # the listener of each client in a backlog
    for inode, (state, details) in rows.items():
        if state == _LISTEN:
            listeners[addresses[inode]].append(inode)
            for (client,) in struct.iter_unpack("<I", details.get(_PENDING, b"")):
                yet_to_accept[client] = inode
    by_inode = {}
    for inode, (state, details) in rows.items():
        peer = int.from_bytes(details.get(_PEER, b""), "little") or yet_to_accept.get(inode, 0)
        by_inode[inode] = Socket(
            address=addresses[inode],
            remote=addresses.get(peer, ""),
            listening=state == _LISTEN,
            accepted=state != _LISTEN and addresses[inode] in listeners,
            peers=(peer,) if peer else (),
        )
    return SocketTable(by_inode, dict(listeners))


def _unix_rows(namespace: str | None) -> Iterator[tuple[int, tuple[int, dict[int, bytes]]]]:
    """Yields each Unix socket's inode, with its state and its attributes."""
    shown = 1 << _NAME | 1 << _PEER | 1 << _PENDING
    request = struct.pack("<B3xiII8x", socket.AF_UNIX, -1, 0, shown)  # unix_diag_req, for every state
    head = struct.pack("<IHH8x", _MESSAGE.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST)
    with _open_diagnostics_in(namespace) if namespace else _open_diagnostics() as kernel:
        kernel.settimeout(_REPLY_TIMEOUT_S)
        kernel.send(head + request)
        while True:
            for kind, body in _netlink_parts(kernel.recv(_MAX_REPLY_BYTES), _MESSAGE):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                state, inode = _UNIX_ROW.unpack_from(body)
                if inode:
                    yield inode, (state, dict(_netlink_parts(body[_UNIX_ROW.size :], _ATTRIBUTE)))


def _netlink_parts(data: bytes, head: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yields the type and the body of each message or attribute."""
    start = 0
    while start + head.size <= len(data):
        length, kind = head.unpack_from(data, start)
        yield kind, data[start + head.size : start + length]
        start += max(head.size, (length + 3) & ~3)


def _open_diagnostics() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)


def _open_diagnostics_in(namespace: str) -> socket.socket:
    """Opens the socket on a thread of its own, which ends at once, so that we stay in our namespace."""

    def enter_and_open() -> socket.socket:
        with Path(namespace).open("rb") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return _open_diagnostics()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_open).result()
