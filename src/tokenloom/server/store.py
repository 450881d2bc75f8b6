"""Keeps recent responses in memory, for `previous_response_id` and item references."""

import threading
from collections import OrderedDict

import msgspec

from tokenloom.server.encoding import Json
from tokenloom.server.errors import ApiError


class StoredResponse(msgspec.Struct):
    """Kept as JSON, whose size is known."""

    response: bytes
    input_items: bytes
    output_items: dict[str, bytes]  # by id, as a later request replays them

    @property
    def size(self) -> int:
        return len(self.response) + len(self.input_items) + sum(map(len, self.output_items.values()))


class ResponseStore:
    """An LRU cache of responses and their conversations, bounded in count and in bytes."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, StoredResponse] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, response: Json, input_items: bytes) -> None:
        output_items = {item["id"]: msgspec.json.encode(_without_logprobs(item)) for item in response["output"]}
        entry = StoredResponse(msgspec.json.encode(response), input_items, output_items)
        with self._lock:
            self._entries[response["id"]] = entry
            self._bytes += entry.size
            while len(self._entries) > self._max_entries or self._bytes > self._max_bytes:
                self._remove(next(iter(self._entries)))

    def get(self, response_id: str) -> StoredResponse:
        with self._lock:
            if response_id not in self._entries:
                message = f"Response with id '{response_id:.200}' not found. Only recent ones are kept, in memory."
                raise ApiError(404, message, "previous_response_not_found")
            self._entries.move_to_end(response_id)
            return self._entries[response_id]

    def item(self, item_id: str) -> bytes:
        """An output item. Its id is its kind, its response's id and its place."""
        _, response_id, *_ = [*item_id.split("_", 2), ""]
        if (item := self.get(f"resp_{response_id}").output_items.get(item_id)) is None:
            raise ApiError(404, f"Item with id '{item_id:.200}' not found.")
        return item

    def delete(self, response_id: str) -> None:
        self.get(response_id)
        with self._lock:
            self._remove(response_id)

    def _remove(self, response_id: str) -> None:
        if entry := self._entries.pop(response_id, None):
            self._bytes -= entry.size


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
