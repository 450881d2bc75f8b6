"""vLLM's /inference/v1/generate: token ids in and out, for trainers."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import TokenLogprobs
from tokenloom.server.bodies import Body, read_body
from tokenloom.server.completions import Completions
from tokenloom.server.encoding import Json, pre_encoded
from tokenloom.server.exchange import ServedModel
from tokenloom.server.logprobs import finite
from tokenloom.session.reply import Reply

_OF_THE_ROUTE = ("output_kind", "detokenize")  # it has no text, and `stream` says how replies come


class TokensBody(Body, kw_only=True):
    token_ids: list[int]
    sampling_params: Json = {}
    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    stream_options: Json | None = None
    cache_salt: str | None = None
    priority: int = 0
    features: Any = None


class TokenGeneration(Completions):
    body_type = TokensBody  # type: ignore[assignment]

    def __init__(self, data: Any, served: ServedModel) -> None:
        body = read_body(data, TokensBody)
        if body.features is not None:
            raise InvalidRequestError("features is not supported. Send pictures to /v1/chat/completions.", "features")
        given = {name: value for name, value in body.sampling_params.items() if value is not None}
        params = {name: value for name, value in given.items() if name not in _OF_THE_ROUTE}
        params.setdefault("max_tokens", served.session.engine.info.max_model_len)
        outer = {name: value for name, value in msgspec.structs.asdict(body).items() if name in data}
        prompt = {"prompt": [outer.pop("token_ids")], "echo": False}
        for name in ("sampling_params", "features"):
            outer.pop(name, None)
        super().__init__(params | outer | prompt, served)

    def whole(self) -> Json:
        result = super().whole()
        return result | {"request_id": result["id"], "prompt_logprobs": result["choices"][0].get("prompt_logprobs")}

    def _choice(self, reply: Reply, text: str, token_ids: list[int], rows: Sequence[TokenLogprobs]) -> Json:
        content = [
            _entry(token_id, row.logprob) | {"top_logprobs": list(map(_entry, row.top_token_ids, row.top_logprobs))}
            for token_id, row in zip(token_ids, rows, strict=False)
        ]
        logprobs = None if self._body.logprobs is None else pre_encoded({"content": content})
        return {"index": reply.index, "token_ids": pre_encoded(token_ids), "logprobs": logprobs}


def _entry(token_id: int, logprob: float) -> Json:
    return {"token": f"token_id:{token_id}", "token_id": token_id, "logprob": finite(logprob)}
