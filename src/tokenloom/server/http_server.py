"""Runs the app under uvicorn, until a signal or the engine's death ends it."""

import asyncio
import logging
import socket
import time
from copy import copy
from types import FrameType

import uvicorn

from tokenloom.server.adapters import AdapterCollector
from tokenloom.server.app import build_app
from tokenloom.server.bridge import Bridge
from tokenloom.server.connections import Acceptor
from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import ServedModel
from tokenloom.server.http_options import HttpOptions
from tokenloom.server.metrics import Metrics, load_line
from tokenloom.server.port import start_listening

logger = logging.getLogger(__name__)

_SECONDS_TO_READ_AN_ERROR = 5


class HttpServer(uvicorn.Server):
    """uvicorn's server, with the engine's polling thread and a shutdown that gives each request a proper end."""

    def __init__(self, served: ServedModel, options: HttpOptions) -> None:
        self._served = served
        self._shutdown_timeout = options.shutdown_timeout
        self._options = options
        session = served.session
        metrics = Metrics(session.engine, session.frontend.options, served.names[0], AdapterCollector(session))
        self._bridge = Bridge(served.session, metrics, served.limits.queue, self._end_now)
        config = uvicorn.Config(
            build_app(served, self._bridge, options),
            interface="asgi3",
            loop="asyncio",
            http="h11",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=int(served.limits.idle_seconds),
        )
        super().__init__(config)

    def serve_on(self, claimed: socket.socket) -> None:
        """Returns once a signal has drained the server. Raises EngineDeadError if the engine died."""
        address = start_listening(claimed, self._served.limits.stall_seconds)
        logger.info("Serving %s at %s://%s", self._served.names[0], "https" if self._options.tls else "http", address)
        self.run([claimed])
        if self._bridge.death is not None:
            raise self._bridge.death

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self._bridge.polling():
            await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        [listener] = sockets or []
        self._acceptor = Acceptor(listener, self.config, self.server_state, self._served.limits, self._options.tls)
        await super().startup(sockets=[])

    async def main_loop(self) -> None:
        logging_load = asyncio.create_task(self._log_load())
        try:
            await super().main_loop()
        finally:
            logging_load.cancel()

    async def _log_load(self) -> None:
        """A line now and then, unless the engine is idle."""
        engine, seconds = self._served.session.engine, self._options.load_seconds
        while self._options.logs_load:
            earlier = copy(engine.stats)
            await asyncio.sleep(seconds)
            if engine.stats != earlier or engine.stats.running or engine.stats.waiting:
                logger.info("%s", load_line(engine.stats, earlier, seconds))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own timeout would cancel the requests, which leaves a bare 500 or a torn stream."""
        self._acceptor.close()
        draining, start = asyncio.create_task(super().shutdown()), time.monotonic()
        training = self._bridge.training
        while not draining.done() and time.monotonic() - start < self._shutdown_timeout:
            if training.is_paused or training.asleep:  # nobody can resume its requests any more
                break
            await asyncio.wait([draining], timeout=0.1)
        self._bridge.fail_all(ApiError(503, "The server is shutting down.", "shutting_down"))
        await asyncio.wait([draining], timeout=_SECONDS_TO_READ_AN_ERROR)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again at the end: a drained server exits with 0."""
        if self.should_exit:
            self._end_now()
        else:
            self.should_exit = True
            logger.info("Finishing the running requests. A second signal ends them at once.")

    def _end_now(self) -> None:
        self.should_exit, self._shutdown_timeout = True, 0
