"""Sockets between each two ranks of a replica, for the steps' headers. A Gloo collective takes many times as long."""

import os
import socket
from multiprocessing.connection import Connection

import psutil

from tokenloom.core.errors import EngineDeadError
from tokenloom.parallel.world import World


def own_address() -> str:
    """Under torchrun, where other hosts reach this one: on Gloo's interface, or else on the way to the first host."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    for address in psutil.net_if_addrs().get(interface, ()):
        if address.family == socket.AF_INET:
            return address.address
    with socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))) as to_first_host:
        return to_first_host.getsockname()[0]


class Peers:
    """All ranks of the world make theirs together. On one host the sockets are files in the ranks' private folder."""

    def __init__(self, world: World) -> None:
        self.first_rank = world.rank_info.rank - world.rank
        self._rank = world.rank
        self._connections: dict[int, Connection] = {}
        if world.replica_size == 1:
            return
        if world.rank_info.store_path is None:
            host = own_address()
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        else:
            listener = socket.create_server(f"{world.rank_info.folder}/p{world.rank_info.rank}", family=socket.AF_UNIX)
        with listener:
            listener.listen(world.replica_size)
            addresses = world.control.gather_values(listener.getsockname())[self.first_rank :]
            for peer, address in enumerate(addresses[: self._rank]):
                self._connections[peer] = _as_connection(_connect(address))
                self._connections[peer].send_bytes(str(self._rank).encode())
            for _ in range(self._rank + 1, world.replica_size):
                connection = _as_connection(listener.accept()[0])
                self._connections[int(connection.recv_bytes(maxlength=8))] = connection
        self._connections = dict(sorted(self._connections.items()))

    def exchange(self, message: bytes) -> list[bytes]:
        """Every rank's message, in rank order. All send before they read, so only one message may be large."""
        messages = [message] * (1 + len(self._connections))
        try:
            for peer in self._connections:
                self._connections[peer].send_bytes(message)
            for peer in self._connections:
                messages[peer] = self._connections[peer].recv_bytes()
        except (EOFError, OSError):
            raise EngineDeadError(f"Rank {self.first_rank + peer} is gone.") from None
        return messages


def _connect(address: str | list[str | int]) -> socket.socket:
    if not isinstance(address, str):
        return socket.create_connection((str(address[0]), int(address[1])))
    link = socket.socket(socket.AF_UNIX)
    link.connect(address)
    return link


def _as_connection(link: socket.socket) -> Connection:
    if link.family != socket.AF_UNIX:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setblocking(True)
    return Connection(link.detach())
