"""Keeps recent responses in memory, for `previous_response_id`."""

import threading
from collections import OrderedDict
from typing import Any

import msgspec

from tokenloom.server.errors import ApiError


class ResponseStore:
    """An LRU cache of responses and their conversations, bounded in count and in bytes."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, tuple[bytes, bytes]] = OrderedDict()  # as JSON, whose size is known
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, response: dict[str, Any], input_items: list[dict[str, Any]]) -> None:
        entry = msgspec.json.encode(response), msgspec.json.encode([*input_items, *response["output"]])
        with self._lock:
            self._entries[response["id"]] = entry
            self._bytes += sum(map(len, entry))
            while len(self._entries) > self._max_entries or self._bytes > self._max_bytes:
                self._remove(next(iter(self._entries)))

    def response(self, response_id: str) -> Any:
        return msgspec.json.decode(self._entry(response_id)[0])

    def conversation(self, response_id: str) -> Any:
        """Every item up to and including that response's output."""
        return msgspec.json.decode(self._entry(response_id)[1])

    def item(self, item_id: str) -> Any:
        """An output item's id is its kind, its response's id and its place."""
        _, response_id, _ = [*item_id.split("_"), "", ""][:3]
        for item in self.response(f"resp_{response_id}")["output"]:
            if item["id"] == item_id:
                return item
        raise ApiError(404, f"Item with id '{item_id}' not found.")

    def delete(self, response_id: str) -> None:
        self._entry(response_id)
        with self._lock:
            self._remove(response_id)

    def _entry(self, response_id: str) -> tuple[bytes, bytes]:
        with self._lock:
            if response_id not in self._entries:
                message = f"Response with id '{response_id}' not found. Only recent ones are kept, in memory."
                raise ApiError(404, message, "previous_response_not_found")
            self._entries.move_to_end(response_id)
            return self._entries[response_id]

    def _remove(self, response_id: str) -> None:
        self._bytes -= sum(map(len, self._entries.pop(response_id, ())))
