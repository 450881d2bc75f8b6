"""The request fields of OpenAI's, Anthropic's and vLLM's APIs that would change a result, and that we lack.

A field of those APIs is either in a dialect's body type, or here, or leaves the result as it is (`user`, `priority`,
`cache_control` and the like). Keys are dotted paths into the body, in which `[]` stands for each item of a list.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenloom.core.errors import InvalidRequestError
from tokenloom.server.encoding import Json


class Refusal(NamedTuple):
    reason: str
    is_neutral: Callable[[Any], bool] = operator.not_  # clients often send a field with the value that turns it off
    own_names: tuple[str, ...] = ()  # for another API's name of a field, which does no harm beside one of these


Refusals = dict[str, Refusal]


def check_refusals(data: Json, refusals: Refusals) -> None:
    for path, refusal in refusals.items():
        listed, _, name = path.rpartition("[].")
        items = _look_up(data, listed) if listed else [data]
        for index, item in enumerate(items if isinstance(items, list) else ()):
            value = _look_up(item, name)
            if value is None or refusal.is_neutral(value):
                continue
            if all(_look_up(item, own_name) is None for own_name in refusal.own_names):
                where = path.replace("[]", f"[{index}]")
                raise InvalidRequestError(f"{where} is not supported: {refusal.reason}.", where)


def _look_up(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _called(*own_names: str) -> Refusal:
    return Refusal(f"this API calls it {own_names[0]}", own_names=own_names)


def _other_names(names: tuple[str, ...], *own_names: str) -> Refusals:
    return {name: _called(*own_names) for name in names if name not in own_names}


def _each(names: str, reason: str) -> Refusals:
    return dict.fromkeys(names.split(), Refusal(reason))


def _unless(*neutral: Any) -> Callable[[Any], bool]:
    return lambda value: value in neutral


# What the dialects call one thing.
_LENGTH = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_STOP = ("stop", "stop_sequences")
_FORMAT = ("response_format", "text.format", "output_config.format", "output_format.type")
_EFFORT = ("reasoning_effort", "reasoning.effort", "output_config.effort")

_EVERYWHERE = {
    **_each("guided_json guided_regex guided_choice guided_grammar", "use structured_outputs"),
    **_each("structural_tag structured_outputs.structural_tag", "use strict tools, or a grammar"),
    **_each(
        "guided_whitespace_pattern structured_outputs.whitespace_pattern structured_outputs.disable_any_whitespace",
        "JSON always has at most one space after a separator",
    ),
    **_each("logits_processors vllm_xargs", "this server runs no custom logits processors"),
    **_each("kv_transfer_params ec_transfer_params", "this server does not exchange caches with others"),
    **_each("return_token_offsets return_assistant_tokens_mask", "ask for return_token_ids"),
    "use_beam_search": Refusal("this server only samples"),
    "logprob_token_ids": Refusal("ask for the likeliest tokens' logprobs, or score a prompt with prompt_logprobs"),
    "repetition_detection.max_pattern_size": Refusal("use max_tokens or a penalty"),
    "chat_template": Refusal("start the server with --chat-template"),
    "prompt_embeds": Refusal("send text or token ids"),
    "multi_modal_data": Refusal("send pictures as image parts of a conversation"),
    "moderation": Refusal("this server has no moderation model"),
}
_IN_CONVERSATIONS = _EVERYWHERE | _each("add_special_tokens", "the chat template writes the special tokens")
_IN_CHOICES = {
    "response_format.schema": Refusal("put it in response_format.json_schema.schema"),
    **_other_names(_STOP, "stop"),
    **_other_names(_FORMAT, "response_format"),
}
_WITHOUT_CHOICES = {
    "n": Refusal("this API gives one reply, so use /v1/chat/completions", _unless(1)),
    "prompt_logprobs": Refusal("use /v1/chat/completions", lambda value: value is False),
    **_each("echo logprobs return_token_ids return_prompt_text", "use /v1/chat/completions"),
}

COMPLETIONS = {
    **_EVERYWHERE,
    **_IN_CHOICES,
    "suffix": Refusal("write the model's fill-in-the-middle tokens into the prompt"),
    **_other_names(_LENGTH, "max_tokens"),
    "top_logprobs": Refusal("in this API, logprobs is the number"),
    **_each("messages tools documents", "a plain prompt has no template, so use /v1/chat/completions"),
}
CHAT_COMPLETIONS = {
    **_IN_CONVERSATIONS,
    **_IN_CHOICES,
    "functions": Refusal("use tools"),
    "function_call": Refusal("use tool_choice", _unless("auto")),
    "audio": Refusal("this model writes only text"),
    "web_search_options": Refusal("this server has no hosted tools", _unless(False)),
    **_other_names(_LENGTH, "max_completion_tokens", "max_tokens"),
    **_other_names(_EFFORT, "reasoning_effort", "reasoning.effort"),
    **_each("system instructions", "send a message with the role system"),
    "previous_response_id": Refusal("send the whole conversation, or use /v1/responses"),
    "tools[].function.input_schema": _called("function.parameters"),
}
RESPONSES = {
    **_IN_CONVERSATIONS,
    **_WITHOUT_CHOICES,
    "background": Refusal("keep the request open, or stream it"),
    "conversation": Refusal("use previous_response_id"),
    "prompt": Refusal("this server stores no prompt templates"),
    "context_management": Refusal('compact in the client, or set truncation to "auto"'),
    "prompt_cache_options.prewarm": Refusal("any request fills the cache, so send one with max_output_tokens 1"),
    "reasoning.mode": Refusal("a model has only its standard mode", _unless("standard")),
    "reasoning.experimental": Refusal("reasoning ends with its request"),
    **_each("previous_input_messages enable_response_messages", "use input items"),
    "messages": _called("input"),
    **_other_names(_LENGTH, "max_output_tokens"),
    **_other_names(_STOP, "stop"),
    **_other_names(_FORMAT, "text.format"),
    **_other_names(_EFFORT, "reasoning.effort"),
    "thinking.type": _called("reasoning.effort", "chat_template_kwargs"),
    "system": _called("instructions"),
    "tools[].input_schema": _called("parameters"),
    "input[].tool_calls": Refusal("send each call as a function_call item"),
}
MESSAGES = {
    **_IN_CONVERSATIONS,
    **_WITHOUT_CHOICES,
    "mcp_servers": Refusal("connect to them in the client"),
    "container": Refusal("this server runs no code"),
    "thread": Refusal("this server keeps no threads, so send the whole conversation"),
    "compaction": Refusal("compact in the client"),
    "resumption": Refusal("a reply ends with its connection", _unless({}, {"type": "disabled"})),
    "output_config.task_budget": Refusal("use max_tokens and thinking.budget_tokens"),
    **_other_names(_LENGTH, "max_tokens"),
    **_other_names(_FORMAT, "output_config.format", "output_format.type"),
    **_other_names(_EFFORT, "output_config.effort"),
    "instructions": _called("system"),
    "previous_response_id": Refusal("send the whole conversation, or use /v1/responses"),
    "parallel_tool_calls": Refusal("use tool_choice.disable_parallel_tool_use", _unless(True)),
    "tools[].parameters": _called("input_schema"),
    "tools[].function": Refusal("give the tool its name and input_schema at its top level"),
    "messages[].tool_calls": Refusal("send each call as a tool_use block"),
}
