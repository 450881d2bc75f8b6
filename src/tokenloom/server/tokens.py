"""/tokenize and /detokenize, with vLLM's fields."""

from typing import Any

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.server.chat_completions import ChatBody
from tokenloom.server.exchange import Json, ServedModel, read_body


class TokenizeBody(msgspec.Struct):
    """In place of a prompt, the body of a chat completion gives the tokens that the model would get for it."""

    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(msgspec.Struct):
    tokens: list[int]


def tokenize(data: Any, served: ServedModel) -> Json:
    body, session = read_body(data, TokenizeBody), served.session
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Give either prompt or messages.", "prompt")
    prompt = read_body(data, ChatBody).chat() if body.prompt is None else body.prompt
    token_ids = session.encode(prompt, body.add_special_tokens).token_ids
    tokenizer = session.frontend.require_tokenizer()
    return {
        "count": len(token_ids),
        "max_model_len": session.engine.info.max_model_len,
        "tokens": token_ids,
        "token_strs": list(map(tokenizer.token_text, token_ids)) if body.return_token_strs else None,
    }


def detokenize(data: Any, served: ServedModel) -> Json:
    token_ids, session = read_body(data, DetokenizeBody).tokens, served.session
    size = session.engine.info.vocab_size
    for token_id in (id_ for id_ in token_ids if not 0 <= id_ < size):
        raise InvalidRequestError(f"Token id {token_id} is outside the vocabulary (0 to {size - 1}).", "tokens")
    return {"prompt": session.frontend.require_tokenizer().decode(token_ids)}
