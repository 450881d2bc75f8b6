"""Errors that a user can act on. Their message names the cause and the remedy; the CLI prints nothing else."""


class TokenloomError(Exception):
    """The base of every error that Tokenloom raises on purpose."""


class ConfigError(TokenloomError, ValueError):
    """Options or a layout that cannot work."""


class ModelError(TokenloomError, ValueError):
    """A model that cannot be found, read or run."""


class NotEnoughMemoryError(TokenloomError):
    """The weights or the cache do not fit on the device."""


class EngineDeadError(TokenloomError):
    """A rank died or hung, and the engine can take no more requests."""


class EngineUnavailableError(TokenloomError):
    """The engine lives but cannot do this now: it sleeps, or its weights are not a whole model."""


class InvalidRequestError(TokenloomError, ValueError):
    """One request is wrong; the engine is unharmed."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """A prompt leaves no room in the context."""

    def __init__(self, prompt_tokens: int, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, and a prompt of {prompt_tokens} tokens "
            "leaves no room for a reply. Shorten the prompt.",
            "prompt",
        )
        self.prompt_tokens = prompt_tokens
        self.limit = limit


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
