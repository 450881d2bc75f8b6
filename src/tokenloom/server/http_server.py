"""Runs the app under uvicorn, until a signal or the engine's death ends it."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from types import FrameType

import uvicorn

from tokenloom.server.app import build_app
from tokenloom.server.bridge import Bridge
from tokenloom.server.exchange import ServedModel
from tokenloom.server.port import start_listening

logger = logging.getLogger(__name__)

_IDLE_CONNECTION_SECONDS = 120  # longer than clients keep theirs, so that none reuses one just as it is closed
_SECONDS_AFTER_DEATH = 5


class HttpServer(uvicorn.Server):
    def __init__(self, served: ServedModel, api_keys: Sequence[str], shutdown_timeout: int) -> None:
        self._served = served
        self._bridge = Bridge(served.dispatcher, served.limits.queue, self._end_soon)
        config = uvicorn.Config(
            build_app(served, self._bridge, api_keys),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=shutdown_timeout,
        )
        super().__init__(config)

    def serve_on(self, claimed: socket.socket) -> None:
        """Returns once a signal has drained the server. Raises EngineDeadError if the engine died."""
        url = start_listening(claimed, self._served.limits.stall_seconds)
        logger.info("Serving %s at %s", self._served.names[0], url)
        self.run([claimed])
        if self._bridge.death is not None:
            raise self._bridge.death

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self._bridge.polling():
            await super().serve(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again at the end: a drained server exits with 0."""
        self.force_exit, self.should_exit = self.should_exit, True
        if not self.force_exit:
            logger.info("Finishing the running requests. A second signal ends them at once.")

    def _end_soon(self) -> None:
        self.should_exit = True
        asyncio.get_running_loop().call_later(_SECONDS_AFTER_DEATH, setattr, self, "force_exit", True)
