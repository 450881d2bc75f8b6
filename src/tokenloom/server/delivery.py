"""Sends an exchange's answer, whole or as a stream, and ends its generation when the client goes away."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom.server.bridge import Bridge, DeltaQueue
from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import Exchange
from tokenloom.server.limits import ServerLimits

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


class Delivery(Response):
    """The HTTP response to a generation. It talks ASGI itself, so that a token costs one wake-up and one write."""

    def __init__(self, exchange: Exchange, bridge: Bridge, limits: ServerLimits, arrival: float) -> None:
        super().__init__()
        self._exchange = exchange
        self._bridge = bridge
        self._limits = limits
        self._arrival = arrival
        self._last_write = time.monotonic()
        self._is_writing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        generating = self._bridge.generating(exchange.replies, exchange.stream, self._arrival)
        with generating as queue, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as departure:
                watcher = asyncio.create_task(self._watch_client(receive, queue, departure))
                try:
                    await (self._stream(queue, send) if exchange.stream else self._wait(queue))
                finally:
                    watcher.cancel()
        self._log(scope["path"])
        if not exchange.stream:
            answer = Response(status_code=499) if departure.expired() else json_response(exchange.whole())
            await answer(scope, receive, send)

    async def _wait(self, queue: DeltaQueue) -> None:
        while queue.unfinished and queue.error is None:
            await queue.has_news.wait()
            queue.has_news.clear()
        if queue.error is not None:
            raise ApiError.of(queue.error)

    async def _stream(self, queue: DeltaQueue, send: Send) -> None:
        exchange = self._exchange
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        data, has_more = exchange.opening(), True
        while True:
            if data:
                self._last_write, self._is_writing = time.monotonic(), True
                await send({"type": "http.response.body", "body": data, "more_body": has_more})
                self._is_writing = False
            if not has_more:
                return
            await queue.has_news.wait()
            queue.has_news.clear()
            # Whatever has piled up goes out in one write, so the cost per token falls as the load rises.
            deltas, queue.deltas = queue.deltas, []
            data = b"".join([exchange.update(reply, delta) for reply, delta in deltas])
            if queue.error is not None:
                data, has_more = data + exchange.failure(ApiError.of(queue.error)), False
            elif not queue.unfinished:
                data, has_more = data + exchange.closing(), False
            elif not data and time.monotonic() - self._last_write >= self._limits.keep_alive_seconds / 2:
                data = exchange.keep_alive()

    async def _watch_client(self, receive: Receive, queue: DeltaQueue, departure: asyncio.Timeout) -> None:
        """Ends the answer once the client has left or stopped reading. Until then it times the keep-alives."""
        while not (self._is_writing and time.monotonic() - self._last_write > self._limits.stall_seconds):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._limits.keep_alive_seconds / 2):
                    if (await receive())["type"] == "http.disconnect":
                        break
            queue.has_news.set()
        departure.reschedule(0)

    def _log(self, path: str) -> None:
        replies = self._exchange.replies
        logger.info(
            "%s: %d prompt tokens (%d cached), %d generated, %s, %.2f s",
            path,
            sum(len(reply.request.prompt_token_ids) for reply in replies),
            sum(reply.num_cached_tokens for reply in replies),
            sum(len(reply.token_ids) for reply in replies),
            replies[-1].finish_reason or "abort",
            time.monotonic() - self._arrival,
        )
