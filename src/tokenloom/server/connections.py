"""Accepts HTTP connections within the limit on open files, and closes those that send no request."""

import asyncio
import logging
import resource
import socket
import ssl
import time
from collections import OrderedDict

from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from tokenloom.server.limits import ServerLimits

logger = logging.getLogger(__name__)

_OTHER_FILES = 128  # left for the engine's sockets, helper processes and imports
_RETRY_SECONDS = 0.1
_EVICTABLE_SECONDS = 2.0  # a younger connection's request may be on its way
_WARNING_SECONDS = 60.0
_READ_BYTES = 256 * 1024


def raise_open_file_limit(connections: int) -> int:
    """Raise the soft limit as far as these connections need and the hard limit allows. Returns how many fit."""
    wanted = connections + _OTHER_FILES
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (wanted if limit == resource.RLIM_INFINITY else min(limit, wanted) for limit in limits)
    if soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
    return max(1, hard - _OTHER_FILES)


class Acceptor:
    """The accept loop. When the server is full, a new client takes the place of the one that has been idle longest.

    If none is idle, it waits in the kernel's backlog. asyncio's own loop has no limit, and floods the log at the last
    file descriptor.
    """

    def __init__(
        self,
        listener: socket.socket,
        config: Config,
        state: ServerState,
        limits: ServerLimits,
        tls: ssl.SSLContext | None,
    ) -> None:
        self.config = config
        self.state = state
        self.limits = limits
        # For all connections. asyncio would allocate one for each read and shrink it, which leaves gaps in the heap
        # that add up to 250 bytes a request.
        self.read_buffer = memoryview(bytearray(_READ_BYTES))
        self._listener = listener
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._capacity = raise_open_file_limit(limits.connections)
        self._count = 0
        self._idle: OrderedDict[_Connection, tuple[float, asyncio.TimerHandle]] = OrderedDict()
        self._opening: set[asyncio.Task] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._next_warning = 0.0
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept)

    def close(self) -> None:
        """Close the port. Open connections stay."""
        if self._retry is not None:
            self._retry.cancel()
            self._retry = None
        self._loop.remove_reader(self._listener)
        self._listener.close()

    def note_idle(self, connection: "_Connection", seconds: float) -> None:
        """The connection is dropped unless a request's headers are whole within this time."""
        self.note_busy(connection)
        self._idle[connection] = time.monotonic(), self._loop.call_later(seconds, connection.transport.abort)

    def note_busy(self, connection: "_Connection") -> None:
        if entry := self._idle.pop(connection, None):
            entry[1].cancel()

    def note_closed(self, connection: "_Connection") -> None:
        self.note_busy(connection)
        self._count -= 1
        self._resume()

    def _accept(self) -> None:
        if self._count >= self._capacity:
            self._make_room(f"the limit is {self._capacity}")
        while self._count < self._capacity:
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                return self._make_room(str(error.strerror))
            self._count += 1
            task = self._loop.create_task(self._open(accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, accepted: socket.socket) -> None:
        connection, deadline = _Connection(self), self.limits.silent_seconds if self._tls else None
        try:
            await self._loop.connect_accepted_socket(
                lambda: connection, accepted, ssl=self._tls, ssl_handshake_timeout=deadline
            )
        except OSError:  # the TLS handshake failed, so the protocol never saw this connection
            self.note_closed(connection)

    def _make_room(self, reason: str) -> None:
        now = time.monotonic()
        if now >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            logger.warning("%d connections are open (%s), so new ones wait or replace idle ones.", self._count, reason)
        oldest = next(iter(self._idle), None)
        if oldest is not None and now - self._idle[oldest][0] >= _EVICTABLE_SECONDS:
            self.note_busy(oldest)
            oldest.transport.close()
        self._loop.remove_reader(self._listener)
        self._retry = self._loop.call_later(_RETRY_SECONDS, self._resume)

    def _resume(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
            self._retry = None
            self._loop.add_reader(self._listener, self._accept)


class _Connection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn's h11 protocol, whatever other parser is installed, which tells the acceptor when it is idle."""

    def __init__(self, acceptor: Acceptor) -> None:
        super().__init__(acceptor.config, acceptor.state, app_state={})
        self._acceptor = acceptor

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state["transport"] = transport  # ASGI has no other way to drop a client
        self._acceptor.note_idle(self, self._acceptor.limits.silent_seconds)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._acceptor.note_closed(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._acceptor.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._acceptor.read_buffer[:nbytes]))

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle is not None and not self.cycle.response_complete:
            self._acceptor.note_busy(self)

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self._acceptor.note_idle(self, self._acceptor.limits.idle_seconds)
        super().on_response_complete()
