"""OpenAI's Completions."""

import codecs
from collections.abc import Sequence
from typing import Any

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import TokenLogprobs
from tokenloom.server.choices import UNSUPPORTED, ChoicesBody, ChoicesExchange
from tokenloom.server.exchange import Json, ServedModel, finite, read_body
from tokenloom.session.reply import Reply
from tokenloom.session.session import Prompt, Request
from tokenloom.text.detokenizer import Delta
from tokenloom.text.tokenizer import Tokenizer

_KIND = "text_completion"
_UNSUPPORTED = UNSUPPORTED | {
    "suffix": "write the model's fill-in-the-middle tokens into the prompt",
    "prompt_embeds": "send text or token ids",
}


class CompletionsBody(ChoicesBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: int = 16
    logprobs: int | None = None
    best_of: int | None = None
    add_special_tokens: bool = True


class _Offsets:
    """Where each token starts in a choice's text. A character may span tokens, and a token may be left out."""

    def __init__(self, tokenizer: Tokenizer | None, skips_special: bool) -> None:
        self._tokenizer = tokenizer
        self._hidden_ids = tokenizer.special_ids if tokenizer and skips_special else frozenset()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def of_prompt(self, token_ids: list[int], text: str) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._length)
            piece = self._decode(token_id)
            for form in (piece, piece.removeprefix(" ")):  # the tokeniser may have added a BOS, or a first space
                if text.startswith(form, self._length):
                    self._length += len(form)
                    break
            else:
                self._length += len(piece) if self._length else 0
        self._length = len(text)
        return offsets

    def of_reply(self, token_ids: list[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._length)
            self._length += 0 if token_id in self._hidden_ids else len(self._decode(token_id))
        return offsets

    def _decode(self, token_id: int) -> str:
        return self._decoder.decode(self._tokenizer.token_bytes(token_id)) if self._tokenizer else ""


class Completions(ChoicesExchange):
    body_type = CompletionsBody

    def __init__(self, data: Any, served: ServedModel) -> None:
        self._body = body = read_body(data, CompletionsBody, _UNSUPPORTED)
        if body.best_of not in (None, body.n):
            raise InvalidRequestError("best_of is not supported: ask for n replies with logprobs.", "best_of")
        self._prompts = _read_prompts(body.prompt)
        params = body.sampling_params(
            max_tokens=body.max_tokens, logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None
        )
        self._prepare_choices(
            body, Request(self._prompts, params, add_special_tokens=body.add_special_tokens), served, "cmpl-"
        )
        self._offsets: dict[int, _Offsets] = {}  # of the choices that have begun
        self._held: dict[int, list[tuple[Reply, Delta]]] = {}

    def whole(self) -> Json:
        choices = [
            self._choice(reply, reply.joined("text"), reply.token_ids, reply.logprobs) | self._ending(reply)
            for reply in self.replies
        ]
        return self._envelope(_KIND, choices) | {"usage": self._usage()}

    def update(self, reply: Reply, delta: Delta) -> bytes:
        first = reply.index - reply.index % self._n
        if self._body.echo and reply.index != first and first not in self._offsets:
            self._held.setdefault(first, []).append((reply, delta))  # the prompt's logprobs come with the first reply
            return b""
        choice = self._choice(reply, delta.text, delta.token_ids, delta.logprobs or ())
        chunk = self._chunk(_KIND, choice | self._ending(reply, delta))
        if reply.index in self._held:
            return chunk + b"".join(self.update(*held) for held in self._held.pop(reply.index))
        return chunk

    def closing(self) -> bytes:
        return self._last_chunks(_KIND)

    def _choice(self, reply: Reply, text: str, token_ids: list[int], rows: Sequence[TokenLogprobs | None]) -> Json:
        choice: Json = {"index": reply.index, "text": text, "logprobs": None}
        body, prompt_ids, starts = self._body, reply.request.prompt_token_ids, []
        if reply.index not in self._offsets:
            self._offsets[reply.index] = _Offsets(self.tokenizer, body.skip_special_tokens)
            if body.return_token_ids:
                choice["prompt_token_ids"] = prompt_ids
            if body.echo:
                prompt = self._prompt_text(reply)
                choice["text"] = prompt + text
                if body.logprobs is not None:
                    starts = self._offsets[reply.index].of_prompt(prompt_ids, prompt)
                    rows = [None, *(self.replies[reply.index - reply.index % self._n].prompt_logprobs or ()), *rows]
        if body.logprobs is not None:
            listed = [*prompt_ids, *token_ids] if starts else token_ids
            choice["logprobs"] = {
                "tokens": list(map(self._token_name, listed)),
                "token_logprobs": [row and finite(row.logprob) for row in rows],
                "top_logprobs": [row and self._top(id_, row) for id_, row in zip(listed, rows, strict=True)],
                "text_offset": starts + self._offsets[reply.index].of_reply(token_ids),
            }
        return choice

    def _prompt_text(self, reply: Reply) -> str:
        prompt = self._prompts[reply.index // self._n]
        if isinstance(prompt, str):
            return prompt
        return self.tokenizer.decode(reply.request.prompt_token_ids) if self.tokenizer else ""

    def _top(self, token_id: int, row: TokenLogprobs) -> dict[str, float]:
        listed = zip([*row.top_token_ids, token_id], [*row.top_logprobs, row.logprob], strict=True)
        return {self._token_name(id_): finite(value) for id_, value in listed}

    def _token_name(self, token_id: int) -> str:
        """Tokens are keys here, so pieces of characters must not all become U+FFFD."""
        piece = self.tokenizer.token_bytes(token_id) if self.tokenizer else b""
        try:
            return piece.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _read_prompts(prompt: str | list[int | str | list[int]]) -> list[Prompt]:
    if isinstance(prompt, str):
        return [prompt]
    several: list[Prompt] = [item for item in prompt if not isinstance(item, int)]
    if several and len(several) < len(prompt):
        raise InvalidRequestError("prompt mixes token ids with whole prompts.", "prompt")
    return several or [[item for item in prompt if isinstance(item, int)]]
