"""Keeps recent responses in memory, for `previous_response_id` and item references."""

import threading
from collections import Counter, OrderedDict

import msgspec

from tokenloom.server.encoding import Json
from tokenloom.server.errors import ApiError

_REFERENCE_BYTES = 8


class StoredResponse(msgspec.Struct):
    """Kept as JSON, whose size is known."""

    response: bytes
    input_items: list[bytes]
    output_items: dict[str, bytes]  # by id, as a later request replays them

    @property
    def own_bytes(self) -> int:
        """Without the input items, which responses share."""
        return len(self.response) + _REFERENCE_BYTES * len(self.input_items) + sum(map(len, self.output_items.values()))


class ResponseStore:
    """An LRU cache of responses and their conversations, bounded in count and in bytes.

    Each turn repeats the items of those before it, pictures and all, so equal items are kept once.
    """

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, StoredResponse] = OrderedDict()
        self._items: dict[bytes, bytes] = {}
        self._item_uses: Counter[bytes] = Counter()
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, response: Json, input_items: list[bytes]) -> None:
        output_items = {item["id"]: msgspec.json.encode(_without_logprobs(item)) for item in response["output"]}
        encoded = msgspec.json.encode(response)
        with self._lock:
            entry = StoredResponse(encoded, list(map(self._share, input_items)), output_items)
            self._entries[response["id"]] = entry
            self._bytes += entry.own_bytes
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

    def _share(self, item: bytes) -> bytes:
        item = self._items.setdefault(item, item)
        if not self._item_uses[item]:
            self._bytes += len(item)
        self._item_uses[item] += 1
        return item

    def _remove(self, response_id: str) -> None:
        if entry := self._entries.pop(response_id, None):
            self._bytes -= entry.own_bytes
            for item in entry.input_items:
                self._item_uses[item] -= 1
                if not self._item_uses[item]:
                    del self._item_uses[item], self._items[item]
                    self._bytes -= len(item)


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
