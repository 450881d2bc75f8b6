"""What wraps the router, so that no route is missed: request ids, CORS and the API key."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Awaitable, Collection, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom.server.delivery import json_response
from tokenloom.server.errors import ApiError
from tokenloom.server.http_options import HttpOptions

_USABLE_ID = re.compile(rb"[!-~]{1,128}")


def with_middleware(app: ASGIApp, options: HttpOptions) -> ASGIApp:
    if options.api_keys:
        open_paths = ["/health", "/ping", *(["/metrics"] if options.public_metrics else [])]
        app = _require_key(
            app, options.api_keys, {root + path for path in open_paths for root in ("", options.root_path)}
        )
    if cors := options.cors:  # outside the key check: a browser's preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=cors.origins,
            allow_methods=cors.methods,
            allow_headers=cors.headers,
            allow_credentials=cors.allow_credentials,
            expose_headers=["X-Request-Id"],
        )
    return _with_request_id(app)


def error_response(request: Request, error: ApiError) -> Response:
    is_anthropic = "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers
    return json_response(error.anthropic_body() if is_anthropic else error.openai_body(), error.status, error.headers)


def _with_request_id(app: ASGIApp) -> ASGIApp:
    """The client's X-Request-Id, or a new one, goes into the request's state and the answer's headers."""

    async def labelled(scope: Scope, receive: Receive, send: Send) -> None:
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        request_id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(12).encode()
        scope["state"]["request_id"] = request_id.decode()

        def send_labelled(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":  # OpenAI's header, and Anthropic's
                message["headers"] = [*message["headers"], (b"x-request-id", request_id), (b"request-id", request_id)]
            return send(message)

        await app(scope, receive, send_labelled)

    return labelled


def _require_key(app: ASGIApp, keys: Sequence[str], open_paths: Collection[str]) -> ASGIApp:
    digests = [hashlib.sha256(key.encode()).digest() for key in keys]  # comparing these hides a key's length

    def is_known(key: str) -> bool:
        digest = hashlib.sha256(key.encode("latin-1")).digest()
        return any(hmac.compare_digest(digest, known) for known in digests)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = [request.headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        if scope["path"] in open_paths or any(map(is_known, offered)):
            return await app(scope, receive, send)
        message = "The API key is missing or wrong. Send it as a bearer token, or in x-api-key."
        await error_response(request, ApiError(401, message, "invalid_api_key"))(scope, receive, send)

    return guarded
