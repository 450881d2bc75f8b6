"""Times each request's way to its first token, for the server's metrics. No plan depends on it."""

import time
from collections.abc import Iterable

from tokenloom.core.protocol import RequestEvent
from tokenloom.scheduler.step_plan import Admission


class RequestClock:
    def __init__(self) -> None:
        self._arrivals: dict[str, float] = {}
        self._starts: dict[str, tuple[float, float]] = {}  # the arrival, and the first step

    def note_arrival(self, request_id: str) -> None:
        self._arrivals[request_id] = time.monotonic()

    def note_admissions(self, admitted: Iterable[Admission]) -> None:
        for admission in admitted:
            if (arrival := self._arrivals.pop(admission.request.id, None)) is not None:
                self._starts[admission.request.id] = arrival, time.monotonic()

    def stamp(self, events: Iterable[RequestEvent]) -> None:
        """Write the times into each request's first event."""
        for event in events if self._starts else ():
            if (times := self._starts.pop(event.request_id, None)) is not None:
                arrival, start = times
                event.queue_seconds, event.prefill_seconds = start - arrival, time.monotonic() - start

    def forget(self, request_id: str) -> None:
        self._arrivals.pop(request_id, None)
        self._starts.pop(request_id, None)
