"""Sends an exchange's answer, whole or as a stream, and ends its generation when the client goes away."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom.server.bridge import Bridge, DeltaQueue
from tokenloom.server.encoding import encode_answer, encode_json
from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import Deltas, Exchange
from tokenloom.server.limits import ServerLimits

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]
_WRITE_BYTES = 2**20
# The most that is encoded on the event loop, in about 10 ms: deltas, and tokens with logprobs.
_INLINE_DELTAS = 2048
_INLINE_LOGPROBS = 256


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode_json(content), status, headers, "application/json")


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
                watcher = asyncio.create_task(self._watch_client(scope, receive, queue, departure))
                try:
                    await (self._stream(queue, send) if exchange.stream else self._send_whole(queue, send))
                finally:
                    watcher.cancel()
        self._log(scope, queue.error)

    async def _send_whole(self, queue: DeltaQueue, send: Send) -> None:
        while queue.unfinished and queue.error is None:
            await queue.has_news.wait()
            queue.has_news.clear()
        if queue.error is not None:
            raise ApiError.of(queue.error)
        num_logprobs = sum(len(reply.logprobs) for reply in self._exchange.replies)
        data = await self._build(lambda: encode_answer(self._exchange.whole()), num_logprobs)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, data, has_more=False)

    async def _stream(self, queue: DeltaQueue, send: Send) -> None:
        exchange = self._exchange
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        data, has_more = exchange.opening(), True
        while True:
            await self._write(send, data, has_more)
            if not has_more:
                return
            await queue.has_news.wait()
            queue.has_news.clear()
            # Whatever has piled up goes out in one write, so the cost per token falls as the load rises.
            deltas, queue.deltas = queue.deltas, []
            error, is_finished = queue.error, not queue.unfinished  # as of these deltas: more may come meanwhile
            data = await self._build_updates(deltas) if deltas else b""
            if error is not None:
                data, has_more = data + exchange.failure(ApiError.of(error)), False
            elif is_finished:
                data, has_more = data + exchange.closing(), False
            elif not data and time.monotonic() - self._last_write >= self._limits.keep_alive_seconds / 2:
                data = exchange.keep_alive()

    async def _build_updates(self, deltas: Deltas) -> bytes:
        if len(deltas) > _INLINE_DELTAS:
            return await asyncio.to_thread(self._exchange.updates, deltas)
        num_logprobs = sum(len(delta.logprobs) for _, delta in deltas if delta.logprobs)
        return await self._build(lambda: self._exchange.updates(deltas), num_logprobs)

    async def _build(self, build: Callable[[], bytes], num_logprobs: int) -> bytes:
        """Logprobs are what makes an answer large. One with many is built in a thread, so that other streams go on."""
        if num_logprobs > _INLINE_LOGPROBS or self._exchange.scores_prompt or self._exchange.replies[0].request.pools:
            return await asyncio.to_thread(build)
        return build()

    async def _write(self, send: Send, data: bytes, has_more: bool) -> None:
        """In slices, since `send` copies what it gets, and waits for the reader only before it does."""
        for start in range(0, len(data), _WRITE_BYTES):
            end = start + _WRITE_BYTES
            self._last_write, self._is_writing = time.monotonic(), True
            await send(
                {"type": "http.response.body", "body": data[start:end], "more_body": has_more or end < len(data)}
            )
            self._is_writing = False

    async def _watch_client(
        self, scope: Scope, receive: Receive, queue: DeltaQueue, departure: asyncio.Timeout
    ) -> None:
        """Ends the answer once the client has left, and drops one that stops reading. It also times the keep-alives."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._limits.keep_alive_seconds / 2):
                    if (await receive())["type"] == "http.disconnect":
                        return departure.reschedule(0)
            if self._is_writing and time.monotonic() - self._last_write > self._limits.stall_seconds:
                scope["state"]["transport"].abort()
            queue.has_news.set()

    def _log(self, scope: Scope, error: Exception | None) -> None:
        replies = self._exchange.replies
        logger.log(
            logging.INFO if error is None else logging.WARNING,
            "%s: %d prompt tokens (%d cached), %d generated, %s, %.2f s",
            scope["path"],
            sum(len(reply.request.prompt_token_ids) for reply in replies),
            sum(reply.num_cached_tokens for reply in replies),
            sum(len(reply.token_ids) for reply in replies),
            (replies[-1].finish_reason or "abort") if error is None else f"error: {ApiError.of(error).cause}",
            time.monotonic() - self._arrival,
            extra={"request_id": scope["state"]["request_id"]},
        )
