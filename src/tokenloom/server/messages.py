"""Anthropic's Messages."""

import re
from typing import Any, Literal

import msgspec
import pydantic_core

from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import (
    Exchange,
    Json,
    SamplingBody,
    ServedModel,
    named_event,
    new_id,
    read_body,
    structured_format,
)
from tokenloom.server.messages_input import MessagesTool, MessagesToolbox, Turn, read_turn
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request
from tokenloom.text.conversation import Chat, Message
from tokenloom.text.detokenizer import Delta
from tokenloom.text.messages import Content, content_text
from tokenloom.text.parser import Kind

# Claude Code opens its system text with this line, which changes each turn and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*", re.IGNORECASE)
_SIGNATURE = "unsigned"  # clients replay only thinking that has one; it is never checked
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
_UNSUPPORTED = {"mcp_servers": "connect to them in the client", "container": "this server runs no code"}


class MessagesToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: str = "disabled"


class OutputFormat(msgspec.Struct):
    type: str
    schema: Json | None = None


class OutputConfig(msgspec.Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class CountBody(SamplingBody, kw_only=True):
    messages: list[Turn]
    system: Content = None
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = msgspec.field(default_factory=MessagesToolChoice)
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    chat_template_kwargs: Json = {}

    def chat(self) -> Chat:
        system = _BILLING_LINE.sub("", content_text(self.system))
        messages = [Message("system", system)] if system else []
        toolbox = MessagesToolbox(self.tools)
        for index, turn in enumerate(self.messages):
            messages += read_turn(turn, toolbox, f"messages[{index}].content")
        choice = self.tool_choice
        last = messages[-1] if messages else None
        return Chat(
            messages=messages,
            tools=toolbox.tools,
            late_tools=list(toolbox.late_tools.values()),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=[choice.name or ""] if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            template_kwargs=self.chat_template_kwargs,
            continue_final_message=last is not None and last.role == "assistant" and not last.tool_calls,
        )


class MessagesBody(CountBody, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None


def count_tokens(data: Any, served: ServedModel) -> Json:
    return {"input_tokens": len(served.session.encode(read_body(data, CountBody).chat()).token_ids)}


class Messages(Exchange):
    body_type = MessagesBody

    def __init__(self, data: Any, served: ServedModel) -> None:
        body = read_body(data, MessagesBody, _UNSUPPORTED)
        form = body.output_config.format or body.output_format
        params = body.sampling_params(
            max_tokens=body.max_tokens,
            stop=body.stop_sequences,
            structured_outputs=form and structured_format(form.type, form.schema, "output_config.format"),
        )
        self._prepare(body, Request([body.chat()], params), served, "msg_")
        [self._reply] = self.replies
        self._has_started = False
        self._open: Kind | None = None
        self._index = -1

    def whole(self) -> Json:
        blocks = [_block(part.kind, part.name, part.text) for part in self._reply.parts]
        return self._message(blocks, len(self._reply.token_ids)) | self._stop()

    def update(self, reply: Reply, delta: Delta) -> bytes:
        events = self._start()
        for kind, text in delta.pieces:
            if kind == "call" or kind not in ("arguments", self._open):
                events += self._close_block()
                self._open, self._index = kind, self._index + 1
                block = _block(kind, text, "", signature="")
                events += named_event("content_block_start", index=self._index, content_block=block)
            if kind != "call":
                events += self._block_delta(*_DELTAS[kind], text)
        return events

    def closing(self) -> bytes:
        usage = self._usage(len(self._reply.token_ids))
        ending = named_event("message_delta", delta=self._stop(), usage=usage) + named_event("message_stop")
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
        return named_event("message_start", message=self._message([], 0))

    def _block_delta(self, kind: str, field: str, text: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta={"type": kind, field: text})

    def _close_block(self) -> bytes:
        if self._open is None:
            return b""
        signature = self._block_delta("signature_delta", "signature", _SIGNATURE) if self._open == "reasoning" else b""
        return signature + named_event("content_block_stop", index=self._index)

    def _message(self, blocks: list[Json], output_tokens: int) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(output_tokens),
        }

    def _usage(self, output_tokens: int) -> Json:
        cached = self._reply.num_cached_tokens
        return {
            "input_tokens": len(self._reply.request.prompt_token_ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }

    def _stop(self) -> Json:
        reply = self._reply
        if isinstance(reply.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_reason}
        reason = "max_tokens" if reply.finish_reason == "length" else "tool_use" if reply.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _block(kind: Kind, name: str, text: str, signature: str = _SIGNATURE) -> Json:
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    if kind == "text":
        return {"type": "text", "text": text}
    try:  # of arguments that were cut off, the whole ones remain, as they do when the SDK reads a stream
        arguments = pydantic_core.from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        arguments = {}
    arguments = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}
