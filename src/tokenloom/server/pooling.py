"""/v1/embeddings, as OpenAI has it; /score, as vLLM; and /v1/rerank, as Jina and Cohere."""

import base64
from typing import Any, ClassVar, Literal

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.sampling_params import PoolingParams
from tokenloom.server.bodies import Body, read_body
from tokenloom.server.encoding import Json, pre_encoded
from tokenloom.server.exchange import Exchange, ServedModel
from tokenloom.server.limits import check_limit
from tokenloom.session.pooling import PoolingTask, Text


class PoolingBody(Body, kw_only=True):
    model: str | None = None
    cache_salt: str = ""
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None


class EmbeddingBody(PoolingBody, kw_only=True):
    input: str | list[Any]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    add_special_tokens: bool = True
    normalize: bool | None = None  # the older name of use_activation


class ScoreBody(PoolingBody, kw_only=True):
    """vLLM has had several names for the two sides."""

    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_1: str | list[str] | None = None
    data_2: str | list[str] | None = None
    queries: str | list[str] | None = None
    documents: str | list[str] | None = None
    items: str | list[str] | None = None


class Document(msgspec.Struct):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: int = 0
    return_documents: bool = True


class PoolingExchange(Exchange):
    """Its answer is never streamed, and always large."""

    scores: ClassVar[bool] = True

    def _start(self, body: PoolingBody, served: ServedModel, count: int, dimensions: int | None = None) -> None:
        served.check_name(body.model)
        check_limit("The number of inputs", count, served.limits.replies, "input")
        params = PoolingParams(
            dimensions=dimensions,
            use_activation=body.use_activation,
            truncate_prompt_tokens=body.truncate_prompt_tokens,
            truncation_side=body.truncation_side,
        )
        self._task = PoolingTask(served.session, params, self.scores)

    def _listed(self, data: list[Any]) -> Json:
        return {
            "id": self.id,
            "object": "list",
            "created": self.created,
            "model": self.model,
            "data": data,
        } | self._usage()

    def _usage(self) -> Json:
        tokens = sum(len(reply.request.prompt_token_ids) for reply in self.replies)
        return {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


class Embeddings(PoolingExchange):
    body_type = EmbeddingBody
    scores = False

    def __init__(self, data: Any, served: ServedModel) -> None:
        body = read_body(data, EmbeddingBody)
        body.use_activation = body.normalize if body.use_activation is None else body.use_activation
        texts = _inputs(body.input)
        self._is_base64 = body.encoding_format == "base64"
        self._start(body, served, len(texts), body.dimensions)
        self._accept(
            body.model, body.cache_salt, self._task.embedding_request(texts, body.add_special_tokens), served, "embd-"
        )

    def whole(self) -> Json:
        return self._listed(
            [
                pre_encoded({"object": "embedding", "index": index, "embedding": self._written(vector)})
                for index, vector in enumerate(self._task.embeddings(self.replies))
            ]
        )

    def _written(self, vector: Any) -> str | list[float]:
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._is_base64 else vector.tolist()


class Scores(PoolingExchange):
    body_type = ScoreBody

    def __init__(self, data: Any, served: ServedModel) -> None:
        body = read_body(data, ScoreBody)
        queries = _one_of(body, "text_1", "data_1", "queries")
        documents = _one_of(body, "text_2", "data_2", "documents", "items")
        self._start(body, served, max(len(queries), len(documents)))
        self._accept(body.model, body.cache_salt, self._task.score_request(queries, documents), served, "score-")

    def whole(self) -> Json:
        scores = enumerate(self._task.scores(self.replies))
        return self._listed([{"object": "score", "index": index, "score": score} for index, score in scores])


class Rerank(PoolingExchange):
    body_type = RerankBody

    def __init__(self, data: Any, served: ServedModel) -> None:
        self._body = body = read_body(data, RerankBody)
        if body.top_n < 0:
            raise InvalidRequestError("top_n must not be negative; 0 lists every document.", "top_n")
        self._texts = [document if isinstance(document, str) else document.text for document in body.documents]
        self._start(body, served, len(self._texts))
        self._accept(
            body.model, body.cache_salt, self._task.score_request([body.query], self._texts), served, "rerank-"
        )

    def whole(self) -> Json:
        ranked = sorted(enumerate(self._task.scores(self.replies)), key=lambda scored: -scored[1])
        results: list[Json] = [
            {"index": at, "relevance_score": score} for at, score in ranked[: self._body.top_n or None]
        ]
        for result in results if self._body.return_documents else ():
            result["document"] = {"text": self._texts[result["index"]]}
        return {"id": self.id, "model": self.model, "results": results} | self._usage()


def _inputs(given: str | list[Any]) -> list[Text]:
    if isinstance(given, str) or (given and type(given[0]) is int):
        return [given]
    if not given or not all(isinstance(text, str | list) for text in given):
        raise InvalidRequestError("input must be a text, token ids, or a list of either that is not empty.", "input")
    return given


def _one_of(body: ScoreBody, *names: str) -> list[str]:
    given = [texts for name in names if (texts := getattr(body, name)) is not None]
    if len(given) != 1:
        raise InvalidRequestError(f"Give exactly one of {', '.join(names)}.", names[0])
    return [given[0]] if isinstance(given[0], str) else given[0]
