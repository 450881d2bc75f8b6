"""Writes logprobs in the forms that the APIs list them in."""

import itertools
from collections.abc import Sequence

from msgspec import Raw

from tokenloom.core.protocol import TokenLogprobs
from tokenloom.server.encoding import Json, pre_encoded
from tokenloom.text.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


class LogprobWriter:
    """One request's logprobs, pre-encoded a token at a time. `names_by_id` is vLLM's `return_tokens_as_token_ids`."""

    def __init__(self, tokenizer: Tokenizer | None, names_by_id: bool) -> None:
        self._tokenizer = tokenizer
        self._names_by_id = names_by_id

    def entries(self, token_ids: Sequence[int], rows: Sequence[TokenLogprobs]) -> list[Raw]:
        """The list of Chat Completions and Responses."""
        return [
            pre_encoded(
                self._entry(token_id, row.logprob)
                | {"top_logprobs": list(map(self._entry, row.top_token_ids, row.top_logprobs))}
            )
            for token_id, row in zip(token_ids, rows, strict=False)
        ]

    def name(self, token_id: int) -> str:
        """A token's name in Completions. Names are keys there, so pieces of characters must not all become U+FFFD."""
        piece = b"" if self._names_by_id else self._bytes(token_id)
        try:
            return piece.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def top(self, token_id: int, row: TokenLogprobs, count: int) -> Raw:
        """One of Completions' `top_logprobs`: the likeliest tokens, and the actual one."""
        end = _end(count)
        listed = zip([*row.top_token_ids[:end], token_id], [*row.top_logprobs[:end], row.logprob], strict=True)
        return pre_encoded({self.name(id_): finite(value) for id_, value in listed})

    def of_prompt(self, token_ids: Sequence[int], rows: Sequence[TokenLogprobs], count: int) -> Raw:
        """vLLM's `prompt_logprobs`: null for the first token, then for each a map from id to logprob and rank."""
        positions: list[Raw | None] = [None]
        for token_id, row in zip(token_ids[1:], rows, strict=True):
            top = zip(row.top_token_ids[: _end(count)], row.top_logprobs, itertools.count(1))
            listed = [(token_id, row.logprob, row.rank), *(other for other in top if other[0] != token_id)]
            ranked = {
                id_: {"logprob": finite(value), "rank": rank, "decoded_token": self._text(id_)}
                for id_, value, rank in listed
            }
            positions.append(pre_encoded(ranked))
        return pre_encoded(positions)

    def _entry(self, token_id: int, logprob: float) -> Json:
        piece = self._bytes(token_id)
        name = f"token_id:{token_id}" if self._names_by_id else piece.decode(errors="replace")
        return {"token": name, "logprob": finite(logprob), "bytes": list(piece)}

    def _bytes(self, token_id: int) -> bytes:
        return self._tokenizer.token_bytes(token_id) if self._tokenizer else b""

    def _text(self, token_id: int) -> str | None:
        return self._tokenizer.token_text(token_id) if self._tokenizer else None


def _end(count: int) -> int | None:
    """Where to cut a position's list. -1 asks for the whole vocabulary."""
    return None if count == -1 else count
