"""What one client may ask of the server. Each limit is far above real use; docs/server.md lists them."""

from typing import Any

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.server.errors import ApiError
from tokenloom.text.media_parts import PICTURE_KINDS


class ServerLimits(msgspec.Struct, frozen=True, kw_only=True):
    body_bytes: int = 32 * 2**20
    picture_bytes: int = 224 * 2**20  # what pictures may add to a body, if the model takes them
    unread_body_bytes: int = 2**30  # of all requests that are being received or tokenised
    n: int = 128
    replies: int = 2048  # prompts times n
    prompt_tokens: int = 2**24  # of all of a request's replies
    listed_token_ids: int = 2**21  # in stop_token_ids, logit_bias, allowed_token_ids and bad_words, times the replies
    prompt_logprobs: int = 2**22  # the values that one answer lists for its prompts
    detokenized_ids: int = 2**20
    stop_strings: int = 64
    stop_string_length: int = 1024
    bad_words: int = 4096
    bad_word_length: int = 256
    name_length: int = 1024  # of a cache_salt, a request_id or a model's name
    messages: int = 2**15
    tools: int = 1024
    queue: int = 4096  # replies that wait or run
    connections: int = 16384
    stored_responses: int = 1024
    stored_bytes: int = 512 * 2**20
    keep_alive_seconds: float = 10.0
    stall_seconds: float = 60.0  # a client that neither sends its body nor reads its answer
    silent_seconds: float = 20.0  # from a connection's start to the end of its first request's headers
    idle_seconds: float = 120.0  # between requests; longer than clients wait, so none reuses a closing connection

    def largest_body(self, takes_pictures: bool) -> int:
        return self.body_bytes + (self.picture_bytes if takes_pictures else 0)

    def check_text_bytes(self, body: Any, size: int) -> None:
        """Only pictures may take a body of `size` bytes past `body_bytes`, since text costs far more to prepare."""
        if size > self.body_bytes and size - _picture_bytes(body) > self.body_bytes:
            raise ApiError(413, f"The request's body is too large: the limit is {self.body_bytes} bytes, and pictures.")


def _picture_bytes(value: Any) -> int:
    if isinstance(value, list):
        return sum(_picture_bytes(item) for item in value if isinstance(item, dict))
    if not isinstance(value, dict):
        return 0
    is_picture = value.get("type") in PICTURE_KINDS
    return len(msgspec.json.encode(value)) if is_picture else sum(map(_picture_bytes, value.values()))


def check_limit(what: str, value: int, limit: int, param: str) -> None:
    if value > limit:
        raise InvalidRequestError(f"{what} is {value}, and the limit is {limit}.", param)
