"""OpenAI's Responses."""

import itertools
import json
import re
import time
from typing import Any, Literal

import msgspec

from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import (
    Exchange,
    Json,
    SamplingBody,
    ServedModel,
    logprob_entries,
    named_event,
    new_id,
    read_body,
    structured_format,
)
from tokenloom.server.responses_input import CUSTOM_PARAMETER, ResponsesTool, ResponsesToolbox, read_items
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request
from tokenloom.text.conversation import Chat, Message
from tokenloom.text.detokenizer import Delta
from tokenloom.text.json_input import valid_unicode
from tokenloom.text.parser import Kind, Piece

_UNSUPPORTED = {
    "background": "keep the request open, or stream it",
    "conversation": "use previous_response_id",
    "prompt": "this server stores no prompt templates",
}
# Fields that a response repeats from its request, and their defaults.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
# For each type of item: its id's prefix, the name of its stream of text, and that text's field.
_ITEMS = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


class TextFormat(msgspec.Struct):
    type: str
    schema: Json | None = None


class TextConfig(msgspec.Struct):
    format: TextFormat | None = None


class ReasoningConfig(msgspec.Struct):
    effort: str | None = None


class ResponsesBody(SamplingBody, kw_only=True):
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesTool = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    reasoning: ReasoningConfig = msgspec.field(default_factory=ReasoningConfig)
    include: list[str] = []
    top_logprobs: int = 0
    chat_template_kwargs: Json = {}


class Responses(Exchange):
    """A Responses exchange. The whole response is built by the same steps as the stream, so the two cannot differ."""

    body_type = ResponsesBody

    def __init__(self, data: Any, served: ServedModel) -> None:
        body = read_body(data, ResponsesBody, _UNSUPPORTED)
        self._store = served.store if body.store else None
        self._input = served.store.conversation(body.previous_response_id) if body.previous_response_id else []
        for item in [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input:
            is_reference = item.get("type") == "item_reference"
            self._input.append(served.store.item(str(item.get("id"))) if is_reference else item)
        self._toolbox = ResponsesToolbox(body.tools)
        form = body.text.format
        params = body.sampling_params(
            max_tokens=body.max_output_tokens,
            logprobs=body.top_logprobs if body.top_logprobs or "message.output_text.logprobs" in body.include else None,
            structured_outputs=form and structured_format(form.type, form.schema, "text.format"),
        )
        self._prepare(body, Request([self._chat(body)], params), served, "resp_")
        [self._reply] = self.replies
        self._echoed = {name: default if data.get(name) is None else data[name] for name, default in _ECHOED.items()}
        self._sequence = itertools.count()
        self._output: list[Json] = []
        self._open: Kind | None = None
        self._chunks: list[str] = []
        self._logprobs: list[Json] = []
        self._custom_input: _StringArgument | None = None

    def _chat(self, body: ResponsesBody) -> Chat:
        messages = read_items(self._input, self._toolbox)  # first, since items may bring tools
        choice, allowed = body.tool_choice, None
        if isinstance(choice, ResponsesTool):
            is_list = choice.type == "allowed_tools"
            listed = [tool for tool in choice.tools or () if tool.name] if is_list else [choice]
            choice, allowed = choice.mode if is_list else "required", list(map(self._toolbox.chosen_name, listed))
        instructions = [Message("system", body.instructions)] if body.instructions else []
        return Chat(
            messages=instructions + messages,
            tools=self._toolbox.tools,
            late_tools=self._toolbox.late_tools,
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_tool_calls=body.parallel_tool_calls,
            thinking=False if body.reasoning.effort == "none" else None,
            reasoning_effort=body.reasoning.effort,
            template_kwargs=body.chat_template_kwargs,
        )

    def whole(self) -> Json:
        reply = self._reply
        pieces: list[Piece] = []
        for part in reply.parts:
            pieces += (
                [("call", part.name), ("arguments", part.text)] if part.kind == "call" else [(part.kind, part.text)]
            )
        self.update(reply, Delta("", reply.token_ids, reply.logprobs, reply.finish_reason, pieces=pieces))
        return self._finish()

    def opening(self) -> bytes:
        return self._progress("response.created") + self._progress("response.in_progress")

    def keep_alive(self) -> bytes:
        """An event that adds nothing, since a comment does not reset Codex's idle timer."""
        return self._delta("", []) if self._open else self._progress("response.in_progress")

    def update(self, reply: Reply, delta: Delta) -> bytes:
        events = b""
        logprobs = logprob_entries(self.tokenizer, delta.token_ids, delta.logprobs) if delta.logprobs else []
        self._logprobs += logprobs
        for kind, text in delta.pieces:
            if kind == "call" or kind not in ("arguments", self._open):
                events += self._close_item("completed") + self._open_item(kind, text)
            if kind != "call":
                events += self._add_text(self._custom_input.feed(text) if self._custom_input else text, logprobs)
        if delta.finish_reason:
            events += self._close_item("completed" if delta.finish_reason == "stop" else "incomplete")
        return events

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
        self._open, self._chunks = kind, []
        events = self._event("response.output_item.added", output_index=place, item=item)
        if "content" in item:
            events += self._item_event("response.content_part.added", part=self._part("", []))
        return events

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        if self._open == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _add_text(self, text: str, logprobs: list[Json]) -> bytes:
        if not text:
            return b""
        self._chunks.append(text)
        return self._delta(text, logprobs)

    def _delta(self, text: str, logprobs: list[Json]) -> bytes:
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
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": "disabled",
            **self._echoed,
        }

    def _finish(self) -> Json:
        reply = self._reply
        prompt, output = len(reply.request.prompt_token_ids), len(reply.token_ids)
        response = self._response("completed" if reply.finish_reason == "stop" else "incomplete")
        response["completed_at"] = int(time.time()) if reply.finish_reason == "stop" else None
        response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": reply.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reply.num_reasoning_tokens},
            "total_tokens": prompt + output,
        }
        if self._store is not None:
            self._store.put(response, self._input)
        return response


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
