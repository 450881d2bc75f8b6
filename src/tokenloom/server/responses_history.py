"""The history of a Responses request: stored items that it refers to, and `truncation: "auto"`."""

import bisect
from typing import Any

import msgspec

from tokenloom.core.errors import ContextLengthError
from tokenloom.server.encoding import Json
from tokenloom.server.exchange import ServedModel
from tokenloom.server.limits import check_limit
from tokenloom.text.conversation import Chat
from tokenloom.text.json_input import read_json


def resolve_items(items: list[Json], previous_response_id: str | None, served: ServedModel) -> list[Json]:
    """The whole conversation: the previous response's, then these items, with each reference replaced."""
    resolved: list[Json] = []
    stored_bytes, limit = 0, served.limits.largest_body(served.session.pictures.are_taken)

    def read(data: bytes) -> Any:
        nonlocal stored_bytes
        stored_bytes += len(data)
        check_limit("The size in bytes of the stored history", stored_bytes, limit, "input")
        return read_json(data)

    if previous_response_id:
        previous = served.store.get(previous_response_id)
        resolved += map(read, previous.input_items)
        resolved += map(read, previous.output_items.values())
    for item in items:
        is_reference = item.get("type") == "item_reference" or (not item.get("type") and "role" not in item)
        resolved.append(read(served.store.item(str(item["id"]))) if is_reference and "id" in item else item)
    served.limits.check_text_bytes(resolved, stored_bytes)
    return resolved


def shortened(chat: Chat, max_output_tokens: int | None, served: ServedModel) -> Chat:
    """A conversation that is too long, without as many of its oldest turns as leaves room for a reply.

    System messages and the last question stay. A call leaves with its results, so that no template meets half a round.
    """
    context, messages = served.session.engine.info.max_model_len, chat.messages
    room = min(max_output_tokens or context // 4, context // 2)
    question = max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)
    starts = [at for at, message in enumerate(messages) if message.role == ("user" if at <= question else "assistant")]

    def starting_at(start: int) -> Chat:
        kept = [m for at, m in enumerate(messages) if at >= start or at == question or m.role == "system"]
        return msgspec.structs.replace(chat, messages=kept)

    def fits(start: int) -> bool:
        try:
            return len(served.encode(starting_at(start))) <= context - room
        except ContextLengthError:
            return False

    if not starts:
        return chat
    return starting_at(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
