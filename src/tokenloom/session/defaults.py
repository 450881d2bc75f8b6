"""What a deployment's options fill in where a request says nothing."""

from pathlib import Path
from typing import Any

import msgspec

from tokenloom.core.errors import ConfigError, InvalidRequestError
from tokenloom.core.options import EngineOptions
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.loading import hub
from tokenloom.text.conversation import Chat

NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class RequestDefaults(msgspec.Struct, frozen=True):
    sampling: dict[str, Any] = {}  # these come before the model's own generation_config.json
    max_tokens: int | None = None  # a cap, as in vLLM
    template_kwargs: dict[str, Any] = {}

    @classmethod
    def of(cls, options: EngineOptions) -> "RequestDefaults":
        overrides = options.override_generation_config or {}
        for name in sorted(overrides.keys() - {*NEUTRAL_SAMPLING, "max_new_tokens"}):
            raise ConfigError(
                f"--override-generation-config takes {', '.join(NEUTRAL_SAMPLING)} and max_new_tokens, not {name}."
            )
        config = _generation_config(options.generation_config) | overrides
        sampling = {name: config[name] for name in NEUTRAL_SAMPLING if config.get(name) is not None}
        try:
            SamplingParams(max_tokens=config.get("max_new_tokens"), **sampling)
        except InvalidRequestError as error:
            raise ConfigError(f"The generation config is not valid: {error}") from None
        return cls(sampling, config.get("max_new_tokens"), options.default_chat_template_kwargs or {})

    def fill_params(self, params: SamplingParams) -> SamplingParams:
        changes = {name: value for name, value in self.sampling.items() if getattr(params, name) is None}
        if self.max_tokens is not None and (params.max_tokens is None or params.max_tokens > self.max_tokens):
            changes |= {"max_tokens": self.max_tokens, "min_tokens": min(params.min_tokens, self.max_tokens)}
        return msgspec.structs.replace(params, **changes) if changes else params

    def fill_chat(self, chat: Chat) -> Chat:
        """What a request says of thinking or effort, in its API's own field, also comes before a default."""
        said = {"enable_thinking": chat.thinking, "thinking": chat.thinking, "reasoning_effort": chat.reasoning_effort}
        defaults = {name: value for name, value in self.template_kwargs.items() if said.get(name) is None}
        return msgspec.structs.replace(chat, template_kwargs=defaults | chat.template_kwargs) if defaults else chat


def _generation_config(source: str) -> dict[str, Any]:
    if source == "auto":
        return {}
    if source == "vllm":
        return NEUTRAL_SAMPLING
    path = Path(source).expanduser() / "generation_config.json"
    if not path.is_file():
        raise ConfigError(
            f"--generation-config takes auto, vllm, or a folder with generation_config.json, not {source}."
        )
    config = hub.read_json(path)
    return NEUTRAL_SAMPLING | config | ({"temperature": 0.0} if config.get("do_sample") is False else {})
