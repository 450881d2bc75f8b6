"""The HTTP routes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from tokenloom import __version__
from tokenloom.core.errors import TokenloomError
from tokenloom.server import adapters, messages, tokens
from tokenloom.server.bridge import Bridge
from tokenloom.server.delivery import Delivery, json_response
from tokenloom.server.dialects import DIALECTS
from tokenloom.server.encoding import Json
from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import Exchange, ServedModel
from tokenloom.server.http_options import HttpOptions
from tokenloom.server.limits import ServerLimits
from tokenloom.server.middleware import error_response, with_middleware
from tokenloom.server.training import add_training_routes
from tokenloom.text.json_input import read_json

T = TypeVar("T")
Handler = Callable[[Any, ServedModel], T]

logger = logging.getLogger(__name__)

# A request that waits for a slow template or a picture's host holds one. Answers are built in asyncio's own threads.
_PREPARING_THREADS = 16

_QUERIES: dict[str, tuple[Handler[Json], type]] = {
    "/v1/messages/count_tokens": (messages.count_tokens, messages.CountBody),
    "/tokenize": (tokens.tokenize, tokens.TokenizeBody),
    "/detokenize": (tokens.detokenize, tokens.DetokenizeBody),
    "/v1/load_lora_adapter": (adapters.load_adapter, adapters.LoadBody),
    "/v1/unload_lora_adapter": (adapters.unload_adapter, adapters.UnloadBody),
}


class _App(FastAPI):
    """FastAPI, whose OpenAPI document also holds the schemas of the bodies that msgspec reads."""

    def __init__(self, root_path: str) -> None:
        super().__init__(title="Tokenloom", version=__version__, redoc_url=None, root_path=root_path)
        self.body_schemas: Json = {}

    def openapi(self) -> Json:
        document = super().openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(self.body_schemas)
        return document


def build_app(served: ServedModel, bridge: Bridge, options: HttpOptions) -> ASGIApp:
    app = _App(options.root_path)
    bodies = _BodyReader(served.limits, served.limits.largest_body(served.session.pictures.are_taken))
    _add_post_routes(app, served, bridge, bodies)
    add_training_routes(app, bridge.training, served.session.frontend.options, options.training_routes, bodies.whole)
    _add_model_routes(app, served)

    @app.api_route("/health", methods=["HEAD"], include_in_schema=False)
    @app.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200 while the step loop lives, and 503 once a rank has died or hung. It needs no key."""
        return json_response({"status": "dead" if bridge.death else "ok"}, 503 if bridge.death else 200)

    @app.get("/get_load", include_in_schema=False)
    @app.get("/load")
    async def load() -> Response:
        """The replies that wait or run, under vLLM's name and the one that its router reads."""
        return json_response(dict.fromkeys(["server_load", "load"], served.session.num_unfinished))

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        """Metrics, in Prometheus's text format."""
        return Response(bridge.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, stream: str = "") -> Response:
        if stream.lower() == "true":
            raise ApiError(400, "stream is not supported: a stored response is sent whole.", param="stream")
        return json_response(msgspec.Raw(served.store.get(response_id).response))

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        served.store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        refusal = ApiError.of(error)
        bridge.metrics.refused.labels(refusal.status).inc()
        label = {"request_id": request.state.request_id}
        logger.warning("%.200a: refused with %d: %s", request.scope["path"], refusal.status, refusal.cause, extra=label)
        return error_response(request, refusal)

    for kind in (TokenloomError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return with_middleware(app, options)


def _add_post_routes(app: _App, served: ServedModel, bridge: Bridge, bodies: "_BodyReader") -> None:
    threads = ThreadPoolExecutor(_PREPARING_THREADS, "prepare")

    async def handle(request: Request, handler: Handler[T]) -> T:
        def work(body: bytes) -> T:
            if request.state.transport.is_closing():
                raise ApiError(499, "The client left while its request waited.")
            data = read_json(body)
            served.limits.check_text_bytes(data, len(body))
            return handler(data, served)

        async with bodies.read(request) as body:
            with bridge.preparing():  # in a thread, since a long conversation takes a while to render and tokenise
                return await asyncio.get_running_loop().run_in_executor(threads, work, body)

    def generation(dialect: type[Exchange]) -> Callable[[Request], Any]:
        async def route(request: Request) -> Response:
            arrival = time.monotonic()
            return Delivery(await handle(request, dialect), bridge, served.limits, arrival)

        return route

    def query(handler: Handler[Json]) -> Callable[[Request], Any]:
        async def route(request: Request) -> Response:
            return json_response(await handle(request, handler))

        return route

    routes = {path: (generation(dialect), dialect.body_type) for path, dialect in DIALECTS.items()}
    routes |= {path: (query(handler), body_type) for path, (handler, body_type) in _QUERIES.items()}
    schemas, components = msgspec.json.schema_components(
        [body_type for _, body_type in routes.values()], ref_template="#/components/schemas/{name}"
    )
    for (path, (route, _)), schema in zip(routes.items(), schemas, strict=True):
        described = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        app.post(path, name=path.removeprefix("/v1").replace("/", " ").strip(), openapi_extra=described)(route)
    app.body_schemas |= components


def _add_model_routes(app: FastAPI, served: ServedModel) -> None:
    created, context = int(time.time()), served.session.engine.info.max_model_len

    def model_entry(name: str) -> Json:
        """A model's description, with both OpenAI's fields and Anthropic's."""
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "tokenloom",
            "max_model_len": context,
            **served.lineage(name),
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
            "lifecycle": "active",
            "max_input_tokens": context - 1,
            "max_tokens": context - 1,
            **dict.fromkeys(["capabilities", "deprecated_at", "line", "retires_at"]),
        }

    @app.get("/v1/models")
    async def models() -> Response:
        names = served.listed_names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": list(map(model_entry, names)), **page})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(model_entry(served.check_name(name)))


class _BodyReader:
    """Receives requests' bodies, within limits on each one's size and time, and on the bytes that all of them hold."""

    def __init__(self, limits: ServerLimits, max_bytes: int) -> None:
        self._limits = limits
        self._max_bytes = max_bytes
        self._held_bytes = 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        chunks: list[bytes] = []
        try:
            await self._receive(request, chunks)
            chunks = [b"".join(chunks)]
            yield chunks[0]
        finally:
            self._held_bytes -= sum(map(len, chunks))

    async def whole(self, request: Request) -> bytes:
        async with self.read(request) as body:
            return body

    async def _receive(self, request: Request, chunks: list[bytes]) -> None:
        limits, size = self._limits, 0
        too_large = f"The request's body is too large: the limit is {self._max_bytes} bytes."
        if int(request.headers.get("content-length", 0)) > self._max_bytes:
            raise ApiError(413, too_large)
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            raise ApiError(415, f"Content-Encoding {encoding} is not supported. Send the body uncompressed.")
        try:
            async with asyncio.timeout(limits.stall_seconds):
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    self._held_bytes += len(chunk)
                    if size > self._max_bytes:
                        raise ApiError(413, too_large)
                    if self._held_bytes > limits.unread_body_bytes:
                        message = f"Over {limits.unread_body_bytes} bytes of requests are waiting. Try again shortly."
                        raise ApiError(429, message, "rate_limit_exceeded")
        except (TimeoutError, ClientDisconnect):
            raise ApiError(408, f"The request's body did not arrive within {limits.stall_seconds:g} seconds.") from None
