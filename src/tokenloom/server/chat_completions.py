"""OpenAI's Chat Completions."""

from typing import Any, Literal

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import TokenLogprobs
from tokenloom.server.choices import UNSUPPORTED, ChoicesBody, ChoicesExchange
from tokenloom.server.exchange import Json, ServedModel, logprob_entries, new_id, read_body
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request
from tokenloom.text.conversation import Chat
from tokenloom.text.detokenizer import Delta
from tokenloom.text.messages import ChatMessage, ChatTool, read_message, read_tool

_CHUNK = "chat.completion.chunk"
_UNSUPPORTED = UNSUPPORTED | {
    "functions": "use tools",
    "audio": "this model writes only text",
    "chat_template": "start the server with --chat-template",
}


class AllowedTools(msgspec.Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class ChatBody(ChoicesBody, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    modalities: list[str] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat(self) -> Chat:
        choice, allowed = self.tool_choice, None
        if isinstance(choice, ToolChoice):
            narrowed = choice.allowed_tools or AllowedTools([choice], "required")
            choice, allowed = narrowed.mode, [read_tool(tool).name for tool in narrowed.tools]
        return Chat(
            messages=[read_message(message) for message in self.messages],
            tools=[read_tool(tool) for tool in self.tools],
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_tool_calls=self.parallel_tool_calls,
            thinking=False if self.reasoning_effort == "none" else None,
            reasoning_effort=self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatCompletions(ChoicesExchange):
    body_type = ChatBody

    def __init__(self, data: Any, served: ServedModel) -> None:
        body = read_body(data, ChatBody, _UNSUPPORTED)
        for modality in set(body.modalities) - {"text"}:
            raise InvalidRequestError(f"{modality} is not supported: this model writes only text.", "modalities")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = body.sampling_params(
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        chat = body.chat()
        self._prepare_choices(body, Request([chat], params), served, "chatcmpl-")
        self._echo = chat.messages[-1].content if body.echo and chat.messages[-1].role == "assistant" else ""
        self._extra = {"prompt_token_ids": self.replies[0].request.prompt_token_ids} if body.return_token_ids else {}
        self._call_counts = [0] * body.n

    def whole(self) -> Json:
        choices = [
            {
                "index": reply.index,
                "message": self._message(reply),
                "logprobs": self._logprobs(reply, reply.token_ids, reply.logprobs),
                **self._ending(reply),
            }
            for reply in self.replies
        ]
        return self._envelope("chat.completion", choices) | {"usage": self._usage(), **self._extra}

    def _message(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": self._echo + reply.joined("text"), "refusal": None}
        if reasoning := reply.joined("reasoning"):
            message["reasoning"] = message["reasoning_content"] = reasoning  # clients read one or the other
        if calls := reply.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_call(call.name, call.text) for call in calls]
        return message

    def opening(self) -> bytes:
        start = {"delta": {"role": "assistant", "content": self._echo}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk(_CHUNK, {"index": reply.index, **start}, **self._extra) for reply in self.replies)

    def update(self, reply: Reply, delta: Delta) -> bytes:
        changes: list[Json] = []
        for kind, text in delta.pieces:
            if kind == "text":
                changes.append({"content": text})
            elif kind == "reasoning":
                changes.append({"reasoning": text, "reasoning_content": text})
            else:
                if kind == "call":
                    self._call_counts[reply.index] += 1
                call = _call(text, "") if kind == "call" else {"function": {"arguments": text}}
                changes.append({"tool_calls": [{"index": self._call_counts[reply.index] - 1, **call}]})
        if not (changes or delta.finish_reason or delta.logprobs or self._return_token_ids):
            return b""
        last = changes.pop() if changes else {}
        chunks = b""
        for change in changes:
            chunks += self._chunk(
                _CHUNK, {"index": reply.index, "delta": change, "logprobs": None, "finish_reason": None}
            )
        logprobs = self._logprobs(reply, delta.token_ids, delta.logprobs or [])
        choice = {"index": reply.index, "delta": last, "logprobs": logprobs, **self._ending(reply, delta)}
        return chunks + self._chunk(_CHUNK, choice)

    def closing(self) -> bytes:
        return self._last_chunks(_CHUNK)

    def _logprobs(self, reply: Reply, token_ids: list[int], rows: list[TokenLogprobs]) -> Json | None:
        if reply.request.logprobs is None:
            return None
        return {"content": logprob_entries(self.tokenizer, token_ids, rows), "refusal": None}


def _call(name: str, arguments: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}
