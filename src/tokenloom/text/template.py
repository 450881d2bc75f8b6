"""Renders a conversation with the model's chat template, and makes up for what that template cannot do."""

import bisect
import contextlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenloom.core.errors import ConfigError, InvalidRequestError, ModelError
from tokenloom.text.conversation import Chat, Message, Tool, ToolCall, announce_tools
from tokenloom.text.formats import Formats
from tokenloom.text.json_input import read_json
from tokenloom.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_RESERVED_KWARGS = {
    "messages",
    "conversations",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
}
_UNLIKE_ANY_MESSAGE = "\uffff"


def read_template_option(option: str) -> str:
    """The option holds a template, or names its file."""
    if "{{" in option or "{%" in option:
        return option
    try:
        data = Path(option).expanduser().read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        raise ConfigError(f"The chat template is neither Jinja nor a file that can be read: {error}.") from None


def model_templates(tokenizer: Tokenizer) -> dict[str, str]:
    """By name. Nearly every model has only "default"; some have "tool_use" as well."""
    folder = tokenizer.folder
    listed = tokenizer.config.get("chat_template") or []
    templates = {"default": listed} if isinstance(listed, str) else {e["name"]: e["template"] for e in listed}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    return templates | {
        name: read_template_option(str(folder / file)) for name, file in files.items() if (folder / file).exists()
    }


class Rendered(msgspec.Struct, frozen=True):
    text: str  # for `Tokenizer.encode`, where control tokens that the messages spell out stay text
    resume_offsets: list[int]  # where later prompts are likely to part from this one


class ChatTemplate:
    """A chat template, with what it accepts. That is found at load, by rendering small probe conversations."""

    def __init__(self, source: str, tokenizer: Tokenizer, formats: Formats) -> None:
        import jinja2
        from transformers.utils.chat_template_utils import render_jinja_template

        self.formats = formats
        self._source = source
        self._render_jinja = render_jinja_template
        self._named_tokens = tokenizer.named_tokens
        self._sorts_tools = tokenizer.is_tiktoken  # as Kimi's own tokeniser class does before it renders
        try:
            self._apply([Message("user", "Hello")], [])
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except Exception:  # it may need what this conversation lacks; a request will say so
            pass

        markup = formats.markup
        control = {
            text
            for text, token_id in tokenizer.added_ids.items()
            if token_id in tokenizer.special_ids or text in markup or (text in source and not text.isalnum())
        }
        self._escape = tokenizer.escaper(control)
        # An operator may explain the tags for calls and reasoning, and the model's own turns may hold them.
        self._escape_trusted = tokenizer.escaper(control if formats.is_harmony else control - markup)
        self._probe()

    def _probe(self) -> None:
        system, user, again = Message("system", "@s"), Message("user", "@u"), Message("user", "@v")
        answer = Message("assistant", "@a")
        calls = [ToolCall(f"00000000{index}", "probe", {"x": f"@c{index}"}) for index in range(2)]
        results = [
            Message("tool", f"@r{index}", tool_call_id=call.id, name="probe") for index, call in enumerate(calls)
        ]
        one_call = Message("assistant", tool_calls=calls[:1])
        tools = [Tool("probe", "@t", {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}})]

        def shows(messages: list[Message], *expected: str) -> bool:
            try:
                text = self._apply(messages, tools)
            except Exception:  # a template can raise anything
                return False
            places = [text.find(mark) for mark in expected]
            return -1 not in places and places == sorted(places)

        self._takes_system = shows([system, user, answer, again], "@s", "@u")  # some move or drop it
        self._takes_late_system = shows([user, answer, system, again], "@a", "@s", "@v")
        self._takes_repeated_roles = shows([user, again], "@u", "@v")
        self._takes_tools = shows([user], "@t")
        self._takes_calls = shows([user, one_call, results[0]], "@c0")
        self._takes_results = shows([user, one_call if self._takes_calls else answer, results[0]], "@r0")
        self._takes_parallel_calls = shows([user, Message("assistant", tool_calls=calls), *results], "@c0", "@c1")
        self._takes_text_beside_reasoning = shows([user, replace(one_call, content="@a", reasoning="@b"), results[0]])
        reasoned = [user, replace(one_call, reasoning="@b"), results[0]]
        self._forgets_reasoning = shows(reasoned, "@b") and not shows([*reasoned, again], "@b")
        if self._takes_calls and not shows([user, one_call, results[0]], self.formats.calls[0].trigger):
            logger.warning(
                "The chat template writes tool calls in a form that the parser does not read, so calls may come back "
                "as text. --tool-call-parser chooses another parser."
            )

    def render(self, chat: Chat, find_resume_offsets: bool) -> Rendered:
        for name in chat.template_kwargs.keys() & _RESERVED_KWARGS:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        tools = [
            Tool(self._escape(tool.name), *_escaped([tool.description, tool.parameters], self._escape))
            for tool in chat.tools
        ]
        messages = self._adapt([self._escape_message(message) for message in chat.messages], tools)
        settings = {
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }
        if chat.thinking is not None:
            settings |= {"enable_thinking": chat.thinking, "thinking": chat.thinking}
        # Clients send an effort unasked, and some templates refuse the levels that they do not know.
        efforts = [{"reasoning_effort": self._escape(chat.reasoning_effort)}, {}] if chat.reasoning_effort else [{}]
        for effort in efforts:
            given = settings | effort | chat.template_kwargs
            try:
                text = self._apply(messages, tools, **given)
            except Exception as error:  # a template can raise anything
                reason = str(error).partition("\n")[0]
            else:
                return Rendered(text, self._resume_offsets(text, messages, tools, given) if find_resume_offsets else [])
        raise InvalidRequestError(f"The model's chat template refused this conversation: {reason}", "messages")

    def _resume_offsets(
        self, text: str, messages: list[Message], tools: list[Tool], settings: dict[str, Any]
    ) -> list[int]:
        """The ends of the system prompt, of the last user message, and of all but the generation prompt.

        Templates mark none of them, so each is found as the place where a shorter conversation parts from this one.
        """
        users = [index + 1 for index, message in enumerate(messages) if message.role == "user"]
        shorter = [messages[:end] for end in {*users[-1:], len(messages)}]
        system = messages[:1] if messages[0].role == "system" else []
        if system or tools:  # some templates need a user message, or put the tools into it
            shorter.append([*system, Message("user", _UNLIKE_ANY_MESSAGE)])
        settings = settings | {"add_generation_prompt": False, "continue_final_message": False}
        offsets = set()
        for conversation in shorter:
            with contextlib.suppress(Exception):  # a template's refusal only costs a cache hit
                offsets.add(_shared_length(text, self._apply(conversation, tools, **settings)))
        return sorted(offsets)

    def _escape_message(self, message: Message) -> Message:
        escape = self._escape_trusted if message.role in ("system", "assistant") else self._escape
        calls = [
            ToolCall(*_escaped([call.id, call.name, _arguments_object(call.arguments)], self._escape))
            for call in message.tool_calls
        ]
        rest = map(self._escape, (message.tool_call_id, message.name))
        return Message(message.role, escape(message.content), self._escape(message.reasoning), calls, *rest)

    def _adapt(self, messages: list[Message], tools: list[Tool]) -> list[Message]:
        """The messages in a form that the template accepts. Nothing moves forward, so the prefix cache still hits."""
        leading = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
        instructions = [message.content for message in messages[:leading]]
        if tools and not self._takes_tools:
            instructions.append(self._explain_tools(tools))
        rest = self._link_results(messages[leading:])
        if self._takes_calls and not self._takes_parallel_calls:
            rest = _one_call_a_turn(rest)
        role = "system" if self._takes_system else "user"
        adapted = [Message(role, "\n\n".join(instructions))] if instructions else []
        for original in rest:
            message = self._adapt_message(original)
            if adapted and message.role == "user" and self._must_join(adapted[-1], original):
                before = adapted.pop()
                message = replace(before, content=f"{before.content}\n\n{message.content}")
            adapted.append(message)
        return adapted

    def _must_join(self, before: Message, original: Message) -> bool:
        """Whether a message that would be the user's goes at the end of the one before it."""
        if before.role == "tool":  # an agent's reminder is no new question, at which reasoning and cache would be lost
            return original.role == "system" and self._forgets_reasoning
        return before.role == "user" and not self._takes_repeated_roles

    def _adapt_message(self, message: Message) -> Message:
        if message.role == "system" and not self._takes_late_system:
            return Message("user", message.content)
        if message.role == "tool" and not self._takes_results:
            return Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
        if message.tool_calls and not self._takes_calls:
            calls = self.formats.calls[0].write((call.name, call.arguments) for call in message.tool_calls)
            return replace(message, content="\n".join(filter(None, [message.content, calls])), tool_calls=[])
        if message.tool_calls and message.reasoning and not self._takes_text_beside_reasoning:
            return replace(message, content="", reasoning="\n".join(filter(None, [message.reasoning, message.content])))
        return message

    def _link_results(self, messages: list[Message]) -> list[Message]:
        """Give calls the ids that the template needs. Results get their tool's name, and the order of the calls."""
        form = self.formats.calls[0].history_id
        calls: dict[str, tuple[int, ToolCall]] = {}
        linked: list[tuple[int, int, Message]] = []
        count = turn = 0
        for message in messages:
            order = count
            if message.role != "tool":
                turn += 1
            for call in message.tool_calls:  # these are this render's own copies
                calls[call.id] = count, call
                call.id = form.format(name=call.name, index=count) if form else call.id
                count += 1
            if message.role != "tool":
                order = -1
            elif message.tool_call_id and message.tool_call_id in calls:
                order, call = calls[message.tool_call_id]
                message = replace(message, tool_call_id=call.id, name=call.name)
            linked.append((turn, order, message))
        return [message for *_, message in sorted(linked, key=lambda entry: entry[:2])]

    def _explain_tools(self, tools: list[Tool]) -> str:
        example = self.formats.calls[0].write([("TOOL_NAME", {"PARAMETER": "VALUE"})])
        return f"{announce_tools(tools)}\n\nTo call one, reply in exactly this form:\n{example}"

    def _apply(self, messages: list[Message], tools: list[Tool], **settings: Any) -> str:
        listed = [{"type": "function", "function": tool.definition()} for tool in tools]
        if self._sorts_tools:
            listed = json.loads(json.dumps(listed, sort_keys=True))
        [text], _ = self._render_jinja(
            [[_message_dict(message) for message in messages]],
            tools=listed or None,
            chat_template=self._source,
            **self._named_tokens | settings,
        )
        return str(text)


def _shared_length(one: str, other: str) -> int:
    """The length of the common prefix. By bisection, since a loop over characters would hold the GIL for long."""
    return bisect.bisect_left(range(len(other)), True, key=lambda last: not one.startswith(other[: last + 1]))


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Split a turn with several calls into turns of one, each followed by its result."""
    split: list[Message] = []
    waiting: list[ToolCall] = []
    for message in messages:
        if message.role != "tool":
            split += [Message("assistant", tool_calls=[call]) for call in waiting]
            waiting = message.tool_calls[1:]
            message = replace(message, tool_calls=message.tool_calls[:1])
        elif waiting and split[-1].role == "tool":
            split.append(Message("assistant", tool_calls=[waiting.pop(0)]))
        split.append(message)
    return split


def _message_dict(message: Message) -> dict[str, Any]:
    """A message as templates read it. They test for a key's presence, so empty fields are left out."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {
        **dict.fromkeys(["reasoning_content", "reasoning", "thinking"], message.reasoning),
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def _arguments_object(arguments: Any) -> dict[str, Any]:
    """An earlier call's arguments as a dict. Invalid JSON is kept as text: a refusal would end the conversation."""
    if isinstance(arguments, dict) or not arguments:
        return arguments or {}
    try:
        parsed = read_json(arguments)
    except InvalidRequestError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"invalid_json": arguments}


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, dict):
        return {_escaped(key, escape): _escaped(item, escape) for key, item in value.items()}
    return [_escaped(item, escape) for item in value] if isinstance(value, list) else value
