"""Anthropic's Messages."""

import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import pydantic_core

from tokenloom.core.errors import InvalidRequestError
from tokenloom.server.bodies import SamplingBody, forget_reasoning, read_body
from tokenloom.server.encoding import Json, named_event
from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import Exchange, ServedModel, new_id
from tokenloom.server.messages_input import MessagesTool, MessagesToolbox, Turn, read_turn, sealed
from tokenloom.server.refusals import MESSAGES, Refusals
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request
from tokenloom.text.conversation import Chat, Message
from tokenloom.text.detokenizer import Delta
from tokenloom.text.messages import Content, read_content
from tokenloom.text.parser import Kind

# Claude Code opens its system text with this line, which changes each turn and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*", re.IGNORECASE)
_SIGNATURE = "unsigned"  # clients replay only thinking that has one; it is never checked
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class MessagesToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    display: str | None = None


class KeptTurns(msgspec.Struct):
    type: str = "all"
    value: int = 1


class ContextEdit(msgspec.Struct):
    type: str
    keep: Literal["all"] | KeptTurns | None = None

    def apply(self, messages: list[Message]) -> None:
        if not self.type.startswith("clear_thinking"):
            message = f"context_management edits of type {self.type} are not supported: edit the history in the client."
            raise InvalidRequestError(message, "context_management")
        keep = self.keep or KeptTurns("thinking_turns")
        if isinstance(keep, KeptTurns) and keep.type != "all":
            forget_reasoning(messages, keep.value)


class ContextManagement(msgspec.Struct):
    edits: Annotated[list[ContextEdit], msgspec.Meta(max_length=16)] = []


class OutputFormat(msgspec.Struct):
    type: str
    schema: Json | None = None


class OutputConfig(msgspec.Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class CountBody(SamplingBody, kw_only=True):
    refusals: ClassVar[Refusals] = MESSAGES

    messages: list[Turn]
    system: Content = None
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = msgspec.field(default_factory=MessagesToolChoice)
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    context_management: ContextManagement = msgspec.field(default_factory=ContextManagement)
    documents: list[Json] = []
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json = {}

    def chat(self) -> Chat:
        system = read_content("system", self.system)
        system.content = _BILLING_LINE.sub("", system.content)
        messages = [system] if system.content else []
        toolbox = MessagesToolbox(self.tools)
        effort = self.output_config.effort
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        for index, turn in enumerate(self.messages):
            effort = (turn.output_config and turn.output_config.effort) or effort
            if turn.clear_at != "next_user_message" or index >= last_user:
                messages += read_turn(turn, toolbox, f"messages[{index}].content")
        for edit in self.context_management.edits:
            edit.apply(messages)
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise InvalidRequestError("tool_choice of type tool needs a name.", "tool_choice")
        if messages and messages[-1] == Message("assistant"):  # there is nothing to continue
            messages.pop()
        last = messages[-1] if messages else None
        return Chat(
            messages=messages,
            tools=toolbox.tools,
            late_tools=list(toolbox.late_tools.values()),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=[choice.name or ""] if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled",
            reasoning_effort=effort,
            documents=self.documents,
            template_kwargs=self.chat_template_kwargs,
            processor_kwargs=self.mm_processor_kwargs,
            continue_final_message=last is not None and last.role == "assistant" and not last.tool_calls,
        )


class MessagesBody(CountBody, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None
    include_reasoning: bool = True


def count_tokens(data: Any, served: ServedModel) -> Json:
    body = read_body(data, CountBody)
    return {"input_tokens": len(served.encode(body.chat(), body.sampling_params(max_tokens=None)))}


class Messages(Exchange):
    body_type = MessagesBody

    def __init__(self, data: Any, served: ServedModel) -> None:
        self._body = body = read_body(data, MessagesBody)
        form = body.output_config.format or body.output_format or OutputFormat("text")
        params = body.sampling_params(
            max_tokens=body.max_tokens,
            structured_outputs=body.structure(form.type, form.schema, "output_config.format"),
        )
        params.stop = [*params.stop_strings, *(body.stop_sequences or ())] or None
        if params.thinking_token_budget is None and body.thinking.type != "disabled":
            params.thinking_token_budget = body.thinking.budget_tokens
        self._prepare(body, Request([body.chat()], params), served, "msg_")
        [self._reply] = self.replies
        self._omits_thinking = body.thinking.display == "omitted" or not body.include_reasoning
        self._room = served.session.engine.info.max_model_len - len(self._reply.request.prompt_token_ids)
        self._has_started = False
        self._open: Kind | None = None
        self._omitted: list[str] = []  # the text of the open thinking block
        self._index = -1

    def whole(self) -> Json:
        blocks = [
            _block(part.kind, part.name, "", sealed(part.text))
            if part.kind == "reasoning" and self._omits_thinking
            else _block(part.kind, part.name, part.text)
            for part in self._reply.parts
        ]
        return self._message(blocks, self._usage()) | self._stop()

    def _update(self, reply: Reply, delta: Delta) -> bytes:
        events = self._start()
        for kind, text in delta.pieces:
            if kind == "call" or kind not in ("arguments", self._open):
                events += self._close_block()
                self._open, self._index = kind, self._index + 1
                block = _block(kind, text, "", signature="")
                events += named_event("content_block_start", index=self._index, content_block=block)
            if kind == "reasoning" and self._omits_thinking:
                self._omitted.append(text)
            elif kind != "call":
                events += self._block_delta(*_DELTAS[kind], text)
        return events

    def closing(self) -> bytes:
        ending = named_event("message_delta", delta=self._stop(), usage=self._usage()) + named_event("message_stop")
        return self._close_block() + ending

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error=error.anthropic_body()["error"])

    def keep_alive(self) -> bytes:
        return self._start() + named_event("ping")

    def _start(self) -> bytes:
        """Sent with the first token and not before, so that it can tell how much came from the cache."""
        if self._has_started:
            return b""
        self._has_started = True
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        return named_event("message_start", message=self._message([], usage))

    def _block_delta(self, kind: str, field: str, text: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta={"type": kind, field: text})

    def _close_block(self) -> bytes:
        if self._open is None:
            return b""
        stop = named_event("content_block_stop", index=self._index)
        if self._open != "reasoning":
            return stop
        signature, self._omitted = sealed("".join(self._omitted)) if self._omits_thinking else _SIGNATURE, []
        return self._block_delta("signature_delta", "signature", signature) + stop

    def _message(self, blocks: list[Json], usage: Json) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            "usage": usage | {"service_tier": "standard"} | dict.fromkeys(["cache_creation", "inference_geo", "speed"]),
            **dict.fromkeys(["stop_reason", "stop_sequence", "stop_details", "container", "diagnostics"]),
        }

    def _usage(self) -> Json:
        cached = self._reply.num_cached_tokens
        return {
            "input_tokens": len(self._reply.request.prompt_token_ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self._reply.token_ids),
            "output_tokens_details": {"thinking_tokens": self._reply.num_reasoning_tokens},
            "server_tool_use": None,
        }

    def _stop(self) -> Json:
        reply = self._reply
        sequence = reply.stop_reason if isinstance(reply.stop_reason, str) else None
        if sequence is not None:
            reason = "stop_sequence"
        elif reply.finish_reason == "abort":
            reason = "pause_turn"  # the client may send the reply back, for the model to go on with
        elif reply.finish_reason != "length":
            reason = "tool_use" if reply.calls else "end_turn"
        elif self._room <= len(reply.token_ids) < self._body.max_tokens:  # the server may also have a cap of its own
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": sequence, "stop_details": None, "container": None}


def _block(kind: Kind, name: str, text: str, signature: str = _SIGNATURE) -> Json:
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    if kind == "text":
        return {"type": "text", "text": text, "citations": None}
    try:  # of arguments that were cut off, the whole ones remain, as they do when the SDK reads a stream
        arguments = pydantic_core.from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        arguments = {}
    arguments = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments, "caller": {"type": "direct"}}
