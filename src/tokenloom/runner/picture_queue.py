"""Holds a request back while threads decode and preprocess its new pictures, so that no step waits for that."""

import itertools
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait

import msgspec

from tokenloom.core.errors import one_line
from tokenloom.core.protocol import NAN_LOGITS, EngineRequest, RequestEvent
from tokenloom.parallel.collectives import Communicator
from tokenloom.runner.pictures import PictureSteps

_IDLE_WAIT_SECONDS = 0.02
_LOOKED_AT = 256  # of the held requests, in one step


class PictureQueue:
    """The ranks of a tensor-parallel group call it alike. The one with the encoder decides, and tells the others."""

    def __init__(self, pictures: PictureSteps | None, group: Communicator) -> None:
        """`group` holds the ranks that have the same requests, on the CPU."""
        self.held: dict[str, EngineRequest] = {}
        self._encoder = None if pictures is None else pictures.encoder
        self._group = group
        self._unfinished: dict[str, EngineRequest] = {}
        self._claims: dict[str, set[bytes]] = {}  # by request: the keys of the pictures that were prepared for it
        self._users: Counter[bytes] = Counter()  # of those keys

    def add(self, request: EngineRequest) -> bool:
        """Whether the request can go on at once. If not, `take_ready` hands it back."""
        if request.pictures:
            self.held[request.id] = self._unfinished[request.id] = request
        return not request.pictures

    def take_ready(self, is_idle: bool) -> tuple[list[EngineRequest], list[RequestEvent]]:
        """The requests that may run now, and the last events of those with a picture that cannot be read."""
        if not self.held:
            return [], []
        verdicts = self._agreed({} if self._encoder is None else self._verdicts(is_idle))
        ready, failed = [], []
        for request_id, error in verdicts.items():
            request = self.held.pop(request_id)
            if error:
                failed.append(RequestEvent(request_id, [], finish_reason="error", error=error))
                self.remove(request_id)
            else:
                ready.append(request)
        return ready, failed

    def remove(self, request_id: str) -> None:
        self.held.pop(request_id, None)
        self._unfinished.pop(request_id, None)
        for key in self._claims.pop(request_id, ()):
            self._users[key] -= 1
            if not self._users[key] and self._encoder is not None:
                del self._users[key]
                self._encoder.discard(key)

    def observe(self, events: Sequence[RequestEvent]) -> bool:
        """Forgets the requests that have ended. Where the tower failed, the event's error is made to say so, and the
        result is true: the prefix cache may then hold pages of NaN."""
        ended = [event for event in events if event.finish_reason and event.request_id in self._unfinished]
        suspects = {event.request_id: event for event in ended if event.error == NAN_LOGITS}
        errors = self._agreed(self._tower_errors(list(suspects))) if suspects else {}
        for request_id, error in errors.items():
            suspects[request_id].error = error
        for event in ended:
            self.remove(event.request_id)
        return bool(errors)

    def _agreed(self, by_request: dict[str, str]) -> dict[str, str]:
        if self._group.size == 1:
            return by_request
        first, *_ = self._group.exchange(msgspec.msgpack.encode(by_request) if by_request else b"")
        return msgspec.msgpack.decode(first) if first else {}

    def _verdicts(self, is_idle: bool) -> dict[str, str]:
        """For each request that need wait no longer, its error or nothing."""
        encoder = self._encoder
        assert encoder is not None
        started: dict[str, list[Future]] = {}
        has_room = encoder.can_prepare_more
        for request in itertools.islice(self.held.values(), _LOOKED_AT):
            new = [picture for picture in request.pictures if encoder.is_new(picture)]
            if not new or request.id in self._claims or has_room:
                started[request.id] = [encoder.prepare(picture) for picture in new]
                claimed = self._claims.setdefault(request.id, set())
                if keys := {picture.key for picture in new} - claimed:
                    self._users.update(keys)
                    claimed.update(keys)
                    has_room = encoder.can_prepare_more
        if is_idle and started and all(started.values()):
            wait(next(iter(started.values())), _IDLE_WAIT_SECONDS)
        verdicts = {}
        for request_id, futures in started.items():
            if all(future.done() for future in futures):
                error = next(filter(None, (future.exception() for future in futures)), None)
                verdicts[request_id] = "" if error is None else f"A picture cannot be read: {one_line(error)[:300]}"
        return verdicts

    def _tower_errors(self, request_ids: Sequence[str]) -> dict[str, str]:
        failures = {} if self._encoder is None else self._encoder.failures
        return {
            request_id: f"The vision tower failed on a picture: {failures[picture.key]}"
            for request_id in request_ids
            for picture in self._unfinished[request_id].pictures
            if picture.key in failures
        }
