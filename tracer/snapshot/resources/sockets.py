"""Waits on sockets. The processes that have the other end of a Unix or a local TCP socket can end them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ....tracefile.records import Need
from ....tracefile.resources import Resource
from ...process.host import OpenFile, Socket, SocketTable
from ...process.socket_tables import unix_address
from .calls import as_int, call_of
from .holders import Holders, find_holders, info_of, job_pids
from .waiter import Waiter, printable

_FAMILY_BYTES, _MAX_UNIX_ADDRESS_BYTES = 2, 110  # of a struct sockaddr_un


def need_of(waiter: Waiter, file: OpenFile, *, writing: bool, polled: bool) -> Need:
    """Returns the need of a thread that waits to use a socket.

    A call that blocks on a socket may end by SO_RCVTIMEO or SO_SNDTIMEO, which can't be read from outside.
    So its need is inferred. A poll has no such timeout.
    """
    call, _ = call_of(waiter.thread)
    table, pid = _table(waiter, file), waiter.process.view.pid
    socket = table.by_inode.get(file.inode, Socket(address=""))
    if socket.listening or call.startswith("accept"):
        return Need(Resource.CLIENT, printable(socket.address) or _name(file, socket))
    if call == "connect" and _is_unix(file):
        address = _address_to_connect(waiter)
        holders = _holders(waiter, file, table.listeners.get(address, ()))
        return holders.need(Resource.SERVER, _name(file, replace(socket, remote=address)), pid, inferred=True)
    holders = _holders(waiter, file, socket.peers)
    if call == "connect" or socket.connecting:  # TCP gives up by itself in the end
        return Holders(holders.pids).need(Resource.SERVER, _name(file, socket), pid)
    resource = Resource.SOCKET_ROOM if writing else Resource.SOCKET_DATA
    need = holders.need(resource, _name(file, socket), pid, inferred=not polled)
    return replace(need, accepted=socket.accepted)


def _is_unix(file: OpenFile) -> bool:
    return file.protocol.startswith("UNIX")


def _table(waiter: Waiter, file: OpenFile) -> SocketTable:
    process, tid = waiter.process, waiter.thread.task.tid
    host = process.view.host
    if not (_is_unix(file) or file.protocol.startswith("TCP")):
        return SocketTable()
    read = host.unix_sockets if _is_unix(file) else host.tcp_sockets
    key = read.__name__, process.once("network", lambda: host.network(tid))
    return process.once(key, lambda: process.job.shared(key, lambda: read(tid)))


def _holders(waiter: Waiter, file: OpenFile, inodes: Iterable[int]) -> Holders:
    def is_still_open(pid: int, descriptor: int) -> bool:
        return pid in job_pids(waiter.process) or bool(info_of(waiter.process, pid, descriptor).text)

    links = [f"socket:[{inode}]" for inode in inodes]
    return find_holders(waiter.process, file, links, is_still_open) if links else Holders()


def _address_to_connect(waiter: Waiter) -> str:
    _, (_, address, size, *_) = call_of(waiter.thread)
    size = max(0, min(as_int(size), _MAX_UNIX_ADDRESS_BYTES))
    return unix_address(waiter.process.memory.read_upto(address, size)[_FAMILY_BYTES:])


def _name(file: OpenFile, socket: Socket) -> str:
    if socket.accepted:
        return printable(f"the connection from {socket.remote or f'a client of {socket.address}'}")
    if socket.remote:
        return printable(f"the connection to {socket.remote}")
    family = "Unix" if _is_unix(file) else file.protocol
    return f"{family} socket {file.inode}".lstrip()
