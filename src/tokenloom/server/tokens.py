"""/tokenize and /detokenize, with vLLM's fields."""

from typing import Any

from tokenloom.core.errors import InvalidRequestError
from tokenloom.server.bodies import Body, read_body
from tokenloom.server.chat_completions import ChatBody
from tokenloom.server.encoding import Json
from tokenloom.server.exchange import ServedModel
from tokenloom.server.limits import check_limit


class TokenizeBody(Body):
    """In place of a prompt, the body of a chat completion gives the tokens that the model would get for it."""

    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int]


def tokenize(data: Any, served: ServedModel) -> Json:
    body, session = read_body(data, TokenizeBody), served.session
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Give either prompt or messages.", "prompt")
    if body.prompt is None:
        chat = read_body(data, ChatBody)
        params = chat.sampling_params(max_tokens=chat.max_completion_tokens or chat.max_tokens)
        token_ids = served.encode(chat.chat(), params)
    else:
        token_ids = served.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    tokenizer = session.frontend.require_tokenizer()
    return {
        "count": len(token_ids),
        "max_model_len": session.engine.info.max_model_len,
        "tokens": token_ids,
        "token_strs": list(map(tokenizer.token_text, token_ids)) if body.return_token_strs else None,
    }


def detokenize(data: Any, served: ServedModel) -> Json:
    token_ids, session = read_body(data, DetokenizeBody).tokens, served.session
    check_limit("The number of tokens", len(token_ids), served.limits.detokenized_ids, "tokens")
    size = session.engine.info.vocab_size
    for token_id in (id_ for id_ in token_ids if not 0 <= id_ < size):
        raise InvalidRequestError(f"Token id {token_id} is outside the vocabulary (0 to {size - 1}).", "tokens")
    return {"prompt": session.frontend.require_tokenizer().decode(token_ids)}
