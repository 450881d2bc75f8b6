"""Errors, in the shape and wording of each API."""

import http
import logging
from typing import Any

from tokenloom.core.errors import (
    ContextLengthError,
    EngineDeadError,
    EngineUnavailableError,
    InvalidRequestError,
    TokenloomError,
)
from tokenloom.core.protocol import NAN_LOGITS, NEEDS_WEIGHTS

logger = logging.getLogger(__name__)

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ApiError(TokenloomError):
    """An error with an HTTP status, which can be written in OpenAI's shape or Anthropic's."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.anthropic_message = message

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextLengthError):  # agents look for these very words, and then compact
            refusal = cls(400, str(error), "context_length_exceeded", error.param)
            refusal.anthropic_message = f"prompt is too long: {error.prompt_tokens} tokens > {error.limit - 1} maximum"
            return refusal
        if isinstance(error, InvalidRequestError):
            return cls(400, str(error), param=error.param)
        if isinstance(error, EngineDeadError):
            return cls(503, str(error), "engine_dead")
        if isinstance(error, EngineUnavailableError):
            return cls(503, str(error), "engine_unavailable")
        logger.error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "The server failed unexpectedly. Its log has the details.")

    @classmethod
    def of_failed_reply(cls, message: str) -> "ApiError":
        """For a reply whose finish reason is "error". It is the request's fault, unless it is the weights'."""
        if message.endswith(NEEDS_WEIGHTS):
            return cls.of(EngineUnavailableError(message))
        return cls(500, message, "nan_logits") if message == NAN_LOGITS else cls(400, message)

    @property
    def cause(self) -> str:
        """For the log. The message of a 400 or 404 may quote the prompt, so there only the code or field is named."""
        if self.status not in (400, 404, 405):
            return str(self)
        return self.code or (f"a bad {self.param}" if self.param else http.HTTPStatus(self.status).phrase.lower())

    @property
    def headers(self) -> dict[str, str]:
        return {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status, {})

    def openai_body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.anthropic_message}, "request_id": None}
