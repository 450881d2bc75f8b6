"""OpenAI's Chat Completions."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import TokenLogprobs
from tokenloom.server.bodies import Verbosity, read_body, thinks_at, with_verbosity
from tokenloom.server.choices import ChoicesBody, ChoicesExchange
from tokenloom.server.encoding import Json, pre_encoded
from tokenloom.server.exchange import ServedModel, new_id
from tokenloom.server.refusals import CHAT_COMPLETIONS, Refusals
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request
from tokenloom.text.conversation import Chat
from tokenloom.text.detokenizer import Delta
from tokenloom.text.media_parts import MEDIA_MARK
from tokenloom.text.messages import ChatMessage, ChatTool, read_message, read_tool

_CHUNK = "chat.completion.chunk"


class AllowedTools(msgspec.Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class Thinking(msgspec.Struct):
    """As clients written for DeepSeek's, GLM's or Anthropic's servers ask for it."""

    type: Literal["auto", "adaptive", "enabled", "disabled"] = "auto"
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None


class Reasoning(msgspec.Struct):
    """As clients written for OpenRouter ask for it."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    exclude: bool = False


class ChatBody(ChoicesBody, kw_only=True):
    refusals: ClassVar[Refusals] = CHAT_COMPLETIONS

    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    include_reasoning: bool = True
    verbosity: Verbosity | None = None
    modalities: list[str] = []
    documents: list[Json] = []
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    return_prompt_text: bool = False

    def __post_init__(self) -> None:
        """Other servers' fields fill in what ours leave open."""
        self.reasoning_effort = self.reasoning_effort or self.reasoning.effort
        self.include_reasoning &= not self.reasoning.exclude
        budgets = self.thinking_token_budget, self.thinking.budget_tokens, self.reasoning.max_tokens
        self.thinking_token_budget = next((budget for budget in budgets if budget is not None), None)

    def _thinks(self) -> bool | None:
        if self.thinking.type != "auto":
            return self.thinking.type != "disabled"
        return thinks_at(self.reasoning_effort) if self.reasoning.enabled is None else self.reasoning.enabled

    def chat(self) -> Chat:
        choice, allowed = self.tool_choice, None
        if isinstance(choice, ToolChoice):
            narrowed = choice.allowed_tools or AllowedTools([choice], "required")
            choice, allowed = narrowed.mode, list({read_tool(tool).name for tool in narrowed.tools})
        return Chat(
            messages=with_verbosity([read_message(message) for message in self.messages], self.verbosity),
            tools=[read_tool(tool) for tool in self.tools],
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_tool_calls=self.parallel_tool_calls,
            thinking=self._thinks(),
            reasoning_effort=self.reasoning_effort,
            documents=self.documents,
            template_kwargs=self.chat_template_kwargs,
            processor_kwargs=self.mm_processor_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatCompletions(ChoicesExchange):
    body_type = ChatBody

    def __init__(self, data: Any, served: ServedModel) -> None:
        self._body = body = read_body(data, ChatBody)
        for modality in set(body.modalities) - {"text"}:
            raise InvalidRequestError(f"{modality} is not supported: this model writes only text.", "modalities")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if body.echo and body.truncate_prompt_tokens is not None:
            raise InvalidRequestError("echo cannot be combined with truncate_prompt_tokens in a chat.", "echo")
        params = body.sampling_params(
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        chat = body.chat()
        self._prepare_choices(body, Request([chat], params), served, "chatcmpl-")
        last = chat.messages[-1]
        self._echo = last.content.replace(MEDIA_MARK, "") if body.echo and last.role == "assistant" else ""
        prompt_ids = self.replies[0].request.prompt_token_ids
        self._extra: Json = {"prompt_token_ids": pre_encoded(prompt_ids)} if body.return_token_ids else {}
        if body.return_prompt_text:
            self._extra["prompt_text"] = served.session.frontend.require_tokenizer().decode(prompt_ids)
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
        answer = self._envelope("chat.completion", choices) | {"usage": self._usage(), **self._extra}
        if self._body.prompt_logprobs is not None:
            answer["prompt_logprobs"] = self._prompt_logprobs(self.replies[0], self._body.prompt_logprobs)
        return answer

    def _message(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": self._echo + reply.joined("text"), "refusal": None}
        if self._body.include_reasoning and (reasoning := reply.joined("reasoning")):
            message["reasoning"] = message["reasoning_content"] = reasoning  # clients read one or the other
        if calls := reply.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_call(call.name, call.text) for call in calls]
        return message

    def opening(self) -> bytes:
        self._count_usage()
        start = {"delta": {"role": "assistant", "content": self._echo}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk(_CHUNK, {"index": reply.index, **start}, **self._extra) for reply in self.replies)

    def _update(self, reply: Reply, delta: Delta) -> bytes:
        changes: list[Json] = []
        for kind, text in delta.pieces:
            if kind == "text":
                changes.append({"content": text})
            elif kind == "reasoning":
                if self._body.include_reasoning:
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
        return {"content": self._logprob_writer.entries(token_ids, rows), "refusal": None}


def _call(name: str, arguments: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}
