"""What one client may ask of the server. Each limit is far above real use; docs/server.md lists them."""

import msgspec

from tokenloom.core.errors import InvalidRequestError


class ServerLimits(msgspec.Struct, frozen=True, kw_only=True):
    body_bytes: int = 32 * 2**20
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
    stored_bytes: int = 256 * 2**20
    keep_alive_seconds: float = 10.0
    stall_seconds: float = 60.0  # a client that neither sends its body nor reads its answer
    silent_seconds: float = 20.0  # from a connection's start to the end of its first request's headers
    idle_seconds: float = 120.0  # between requests; longer than clients wait, so none reuses a closing connection


def check_limit(what: str, value: int, limit: int, param: str) -> None:
    if value > limit:
        raise InvalidRequestError(f"{what} is {value}, and the limit is {limit}.", param)
