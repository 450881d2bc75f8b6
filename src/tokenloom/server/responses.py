"""OpenAI's Responses."""

import itertools
import json
import re
import time
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Raw

from tokenloom.core.errors import ContextLengthError
from tokenloom.server.bodies import SamplingBody, Verbosity, forget_reasoning, read_body, thinks_at, with_verbosity
from tokenloom.server.encoding import Json, named_event, pre_encoded
from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import Exchange, ServedModel, new_id
from tokenloom.server.refusals import RESPONSES, Refusals
from tokenloom.server.responses_history import resolve_items, shortened
from tokenloom.server.responses_input import CUSTOM_PARAMETER, ResponsesTool, ResponsesToolbox, read_items
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request
from tokenloom.text.conversation import Chat, Message
from tokenloom.text.detokenizer import Delta
from tokenloom.text.json_input import valid_unicode
from tokenloom.text.parser import Kind, Piece

# Fields that a response repeats from its request as they were read.
_ECHOED = (
    "instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls", "previous_response_id",
    "prompt_cache_key", "reasoning", "safety_identifier", "store", "top_logprobs", "truncation", "user",
)  # fmt: skip
# For each type of item: its id's prefix, the name of its stream of text, and that text's field.
_ITEMS = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


class TextFormat(msgspec.Struct):
    type: str
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextConfig(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None

    def echo(self) -> Json:
        form = self.format or TextFormat("text")
        echoed: Json = {"type": form.type}
        if form.type == "json_schema":
            echoed = msgspec.structs.asdict(form) | {"name": form.name or "response", "strict": bool(form.strict)}
        return {"format": echoed, "verbosity": self.verbosity or "medium"}


class ReasoningConfig(msgspec.Struct):
    effort: str | None = None
    summary: str | None = None  # the reasoning itself is sent, in place of a summary
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class ResponsesBody(SamplingBody, kw_only=True):
    refusals: ClassVar[Refusals] = RESPONSES

    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: int | None = None
    tools: list[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesTool = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None  # of hosted tools, which are never called here
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    reasoning: ReasoningConfig = msgspec.field(default_factory=ReasoningConfig)
    include_reasoning: bool = True
    include: list[str] = []
    top_logprobs: int = 0
    documents: list[Json] = []
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json = {}
    metadata: Json = {}
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    user: Any = None


class Responses(Exchange):
    """A Responses exchange. The whole response is built by the same steps as the stream, so the two cannot differ."""

    body_type = ResponsesBody

    def __init__(self, data: Any, served: ServedModel) -> None:
        self._body = body = read_body(data, ResponsesBody)
        given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        items = resolve_items(given, body.previous_response_id, served)
        self._toolbox = ResponsesToolbox(body.tools, served.limits.tools)
        form = body.text.format or TextFormat("text")
        params = body.sampling_params(
            max_tokens=body.max_output_tokens,
            logprobs=body.top_logprobs if body.top_logprobs or "message.output_text.logprobs" in body.include else None,
            structured_outputs=body.structure(form.type, form.schema, "text.format"),
        )
        chat = self._chat(items)
        try:
            self._prepare(body, Request([chat], params), served, "resp_")
        except ContextLengthError:
            if body.truncation != "auto":
                raise
            self._prepare(body, Request([shortened(chat, body.max_output_tokens, served)], params), served, "resp_")
        [self._reply] = self.replies
        self._store = served.store
        self._input = list(map(msgspec.json.encode, items)) if body.store else []
        self._echoed = {name: pre_encoded(value) for name, value in _echoed(body, data).items()}
        self._sequence = itertools.count()
        self._output: list[Json] = []
        self._open: Kind | None = None
        self._chunks: list[str] = []
        self._logprobs: list[Raw] = []  # of the open item
        self._custom_input: _StringArgument | None = None

    def _chat(self, items: list[Json]) -> Chat:
        body = self._body
        messages = read_items(items, self._toolbox)  # first, since items may bring tools
        if body.reasoning.context == "current_turn":
            question = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
            forget_reasoning(messages[:question], kept_turns=0)
        choice, allowed = body.tool_choice, None
        if isinstance(choice, ResponsesTool):
            is_list = choice.type == "allowed_tools"
            listed = [tool for tool in choice.tools or () if tool.name] if is_list else [choice]
            choice, allowed = choice.mode if is_list else "required", list(set(map(self._toolbox.chosen_name, listed)))
        instructions = [Message("system", body.instructions)] if body.instructions else []
        return Chat(
            messages=with_verbosity(instructions + messages, body.text.verbosity),
            tools=self._toolbox.tools,
            late_tools=self._toolbox.late_tools,
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_tool_calls=body.parallel_tool_calls,
            thinking=thinks_at(body.reasoning.effort),
            reasoning_effort=body.reasoning.effort,
            documents=body.documents,
            template_kwargs=body.chat_template_kwargs,
            processor_kwargs=body.mm_processor_kwargs,
        )

    def whole(self) -> Json:
        for part in self._reply.parts:
            pieces: list[Piece] = [(part.kind, part.text)]
            if part.kind == "call":
                pieces = [("call", part.name), ("arguments", part.text)]
            self._add_pieces(pieces, self._logprob_writer.entries(part.token_ids, part.logprobs))
        self._close_last_item()
        return self._finish()

    def opening(self) -> bytes:
        return self._progress("response.created") + self._progress("response.in_progress")

    def keep_alive(self) -> bytes:
        """An event that adds nothing, since a comment does not reset Codex's idle timer."""
        return self._delta("", []) if self._open else self._progress("response.in_progress")

    def _update(self, reply: Reply, delta: Delta) -> bytes:
        logprobs = self._logprob_writer.entries(delta.text_token_ids, delta.text_logprobs)
        events = self._add_pieces(delta.pieces, logprobs)
        return events + self._close_last_item() if delta.finish_reason else events

    def _add_pieces(self, pieces: Sequence[Piece], text_logprobs: list[Raw]) -> bytes:
        events = b""
        for kind, text in pieces:
            if kind == "reasoning" and not self._body.include_reasoning:
                continue
            if kind == "call" or kind not in ("arguments", self._open):
                events += self._close_item("completed") + self._open_item(kind, text)
            if kind == "text":
                self._logprobs += text_logprobs
                events, text_logprobs = events + self._add_text(text, text_logprobs), []
            elif kind != "call":
                events += self._add_text(self._custom_input.feed(text) if self._custom_input else text, [])
        return events

    def _close_last_item(self) -> bytes:
        return self._close_item("completed" if self._reply.finish_reason == "stop" else "incomplete")

    def closing(self) -> bytes:
        response = self._finish()
        return self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> bytes:
        reason = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": str(error)}
        return self._event("response.failed", response=self._response("failed") | {"error": reason})

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event(name, sequence_number=next(self._sequence), **fields)

    def _progress(self, name: str) -> bytes:
        return self._event(name, response=self._response("in_progress"))

    def _item_event(self, name: str, /, **fields: Any) -> bytes:
        item = self._output[-1]
        if "content" in item:
            fields["content_index"] = 0
        return self._event(name, item_id=item["id"], output_index=len(self._output) - 1, **fields)

    def _open_item(self, kind: Kind, name: str) -> bytes:
        item: Json
        if kind == "text":
            item = {"type": "message", "role": "assistant", "content": []}
        elif kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        else:
            client_tool = self._toolbox.client_tool(name)
            item = {
                "type": "custom_tool_call" if client_tool.is_custom else "function_call",
                "call_id": new_id("call_"),
            }
            item |= {"name": client_tool.name, _ITEMS[item["type"]][2]: ""}
            item |= {"namespace": client_tool.namespace} if client_tool.namespace else {}
            self._custom_input = _StringArgument() if client_tool.is_custom else None
        place = len(self._output)
        item |= {"id": f"{_ITEMS[item['type']][0]}_{self.id.removeprefix('resp_')}_{place}", "status": "in_progress"}
        self._output.append(item)
        self._open, self._chunks, self._logprobs = kind, [], []
        events = self._event("response.output_item.added", output_index=place, item=item)
        if "content" in item:
            events += self._item_event("response.content_part.added", part=self._part("", []))
        return events

    def _part(self, text: str, logprobs: list[Raw]) -> Json:
        if self._open == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _add_text(self, text: str, logprobs: list[Raw]) -> bytes:
        if not text:
            return b""
        self._chunks.append(text)
        return self._delta(text, logprobs)

    def _delta(self, text: str, logprobs: list[Raw]) -> bytes:
        extra = {"logprobs": logprobs} if self._open == "text" else {}
        return self._item_event(f"{_ITEMS[self._output[-1]['type']][1]}.delta", delta=text, **extra)

    def _close_item(self, status: str) -> bytes:
        if self._open is None:
            return b""
        events = self._add_text(self._custom_input.rest(), []) if self._custom_input else b""
        item, text = self._output[-1], "".join(self._chunks)
        _, stream, field = _ITEMS[item["type"]]
        extra: Json = {"message": {"logprobs": self._logprobs}, "function_call": {"name": item.get("name")}}
        events += self._item_event(f"{stream}.done", **{field: text}, **extra.get(item["type"], {}))
        if "content" in item:
            item["content"] = [self._part(text, self._logprobs)]
            events += self._item_event("response.content_part.done", part=item["content"][0])
        else:
            item[field] = text
        item["status"] = status
        self._open = self._custom_input = None
        return events + self._event("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _response(self, status: str) -> Json:
        sampling = self._reply.request.sampling
        cut_by = "abort" if self._reply.finish_reason == "abort" else "max_output_tokens"
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": cut_by} if status == "incomplete" else None,
            "output": self._output,
            "usage": None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "background": False,
            "service_tier": "default",
            **self._echoed,
        }

    def _finish(self) -> Json:
        reply = self._reply
        prompt, output = len(reply.request.prompt_token_ids), len(reply.token_ids)
        response = self._response("completed" if reply.finish_reason == "stop" else "incomplete")
        response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": reply.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reply.num_reasoning_tokens},
            "total_tokens": prompt + output,
        }
        if self._body.store:
            self._store.put(response, self._input)
        return response


def _echoed(body: ResponsesBody, data: Json) -> Json:
    """What a response repeats of its request. The spec requires fields there that a request may leave out."""

    def complete(tool: Json) -> Json:
        is_function = tool.get("type", "function") == "function"
        return (
            {"type": "function", "description": None, "parameters": None, "strict": None} | tool
            if is_function
            else tool
        )

    choice: Any = body.tool_choice
    if isinstance(choice, ResponsesTool):
        choice = {"type": choice.type} | ({"mode": choice.mode} if choice.tools else {}) | data["tool_choice"]
    return {name: getattr(body, name) for name in _ECHOED} | {
        "text": body.text.echo(),
        "tool_choice": choice,
        "tools": list(map(complete, data.get("tools") or ())),
    }


class _StringArgument:
    """Streams a custom tool's input out of the arguments `{"input": "..."}` that the model writes."""

    _OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_PARAMETER}"\s*:\s*"')
    # Whole characters and escapes. The first half of a surrogate pair waits for what follows it.
    _WHOLE = re.compile(
        r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4}|(?=[^\\]|\\[^u])))*'
    )
    _STRAY_BACKSLASH = re.compile(r'(\\["\\/bfnrtu])|\\')

    def __init__(self) -> None:
        self._unread = ""
        self._is_open = False

    def feed(self, text: str) -> str:
        self._unread += text
        if not self._is_open:
            if not (opening := self._OPENING.match(self._unread)):
                return ""
            self._is_open, self._unread = True, self._unread[opening.end() :]
        whole = self._WHOLE.match(self._unread)
        assert whole is not None
        self._unread = self._unread[whole.end() :]
        escaped = self._STRAY_BACKSLASH.sub(lambda match: match[1] or "\\\\", whole[0])
        return valid_unicode(json.loads(f'"{escaped}"', strict=False))

    def rest(self) -> str:
        """Arguments of another shape go to the tool as they are, and it can tell the model what is wrong."""
        return "" if self._is_open else self._unread
