"""Carries the engine's events from a polling thread to the event loop's requests."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from tokenloom.core.errors import EngineDeadError
from tokenloom.core.protocol import RequestEvent
from tokenloom.server.errors import ApiError
from tokenloom.server.metrics import Metrics
from tokenloom.session.reply import Reply
from tokenloom.session.session import Session
from tokenloom.session.training import Training
from tokenloom.text.detokenizer import Delta

logger = logging.getLogger(__name__)


class DeltaQueue:
    """The deltas of one request that have not been sent yet. The engine never waits for its reader."""

    def __init__(self, replies: int, keeps_deltas: bool, metrics: Metrics, arrival: float) -> None:
        self.deltas: list[tuple[Reply, Delta]] = []
        self.unfinished = replies
        self.error: Exception | None = None
        self.has_news = asyncio.Event()
        self._keeps_deltas = keeps_deltas
        self._metrics = metrics
        self._arrival = arrival
        self._first_token_times: dict[int, float] = {}
        self._last_token_times: dict[int, float] = {}
        self._longest = 0

    def put(self, reply: Reply, delta: Delta) -> None:
        now = time.monotonic()
        if (previous := self._last_token_times.get(reply.index)) is None:
            self._first_token_times[reply.index] = now
            self._metrics.first_token.observe(now - self._arrival)
        else:
            self._metrics.between_tokens.observe(now - previous)
        self._last_token_times[reply.index] = now
        if delta.finish_reason:
            self._finish(reply, now)
        if delta.finish_reason == "error":
            self.fail(ApiError.of_failed_reply(reply.error or "The engine could not finish this reply."))
        elif self._keeps_deltas:
            self.deltas.append((reply, delta))
            self.has_news.set()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.has_news.set()

    def _finish(self, reply: Reply, now: float) -> None:
        metrics, length = self._metrics, len(reply.token_ids)
        decode_seconds = now - self._first_token_times[reply.index]
        metrics.finished.labels(reply.finish_reason).inc()
        metrics.latency.observe(now - self._arrival)
        metrics.decode_time.observe(decode_seconds)
        metrics.prompt_tokens.observe(len(reply.request.prompt_token_ids))
        metrics.generated_tokens.observe(length)
        if length > 1:
            metrics.per_token.observe(decode_seconds / (length - 1))
        self._longest = max(self._longest, length)
        self.unfinished -= 1
        if not self.unfinished:
            metrics.longest_reply.observe(self._longest)
        self.has_news.set()


class Bridge:
    """The link between the engine's polling thread and the event loop. Call its methods from the event loop only."""

    def __init__(self, session: Session, metrics: Metrics, queue_limit: int, on_death: Callable[[], None]) -> None:
        self.metrics = metrics
        self.death: EngineDeadError | None = None
        self.training = Training(session.engine, session.frontend.options, may_wait=True)
        self._session = session
        self._queue_limit = queue_limit
        self._on_death = on_death
        self._queues: set[DeltaQueue] = set()
        self._preparing = 0
        self._is_closing = False
        self._ending: Exception | None = None

    @contextlib.contextmanager
    def polling(self) -> Iterator[None]:
        thread = threading.Thread(target=self._poll, args=[asyncio.get_running_loop()], name="poll", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_closing = True
            thread.join()

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Holds a place in the queue while a request is tokenised, so that a full queue refuses it before that."""
        self._check_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    @contextlib.contextmanager
    def generating(self, replies: list[Reply], stream: bool, arrival: float) -> Iterator[DeltaQueue]:
        """Submit the replies, and cancel those that have not ended when the block does."""
        self._check_room(len(replies))
        self.training.check_serving()
        queue = DeltaQueue(len(replies), stream, self.metrics, arrival)
        self._queues.add(queue)
        try:
            self._session.submit(replies, queue.put)
            yield queue
        finally:
            self._queues.discard(queue)
            if queue.unfinished and self.death is None:
                self.metrics.finished.labels("abort").inc(queue.unfinished)
                with contextlib.suppress(EngineDeadError):
                    self._session.cancel(replies)

    def fail_all(self, error: Exception) -> None:
        """Every request that runs or comes later gets this error, or the one given before it."""
        self._ending = self._ending or error
        for queue in self._queues:
            queue.fail(self._ending)

    def _check_room(self, replies: int) -> None:
        if self._ending is not None:
            raise self._ending
        queued = self._session.num_unfinished + self._preparing
        if queued and queued + replies > self._queue_limit:
            message = f"The queue is full: its limit is {self._queue_limit} replies. Try again shortly."
            raise ApiError(429, message, "rate_limit_exceeded")

    def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while not self._is_closing:
                if events := self._session.engine.poll():
                    loop.call_soon_threadsafe(self._deliver, events)
        except Exception as error:
            loop.call_soon_threadsafe(self._die, error)

    def _deliver(self, events: list[RequestEvent]) -> None:
        for event in events:
            if event.queue_seconds is not None:
                self.metrics.queue_time.observe(event.queue_seconds)
                self.metrics.prefill_time.observe(event.prefill_seconds)
        try:
            self._session.deliver(events)
        except Exception as error:  # events are lost, and a server that hangs is worse than one that ends
            self._die(error)

    def _die(self, error: Exception) -> None:
        if not isinstance(error, EngineDeadError):
            logger.error("Handling the engine's events failed.", exc_info=error)
            error = EngineDeadError(f"Handling the engine's events failed with {type(error).__name__}.")
        self.death = self.death or error
        self.fail_all(error)
        self._on_death()
