"""Finds a model's chat templates, and renders a conversation with one so that users' text stays text."""

import bisect
import contextlib
import copy
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.core.errors import ConfigError, InvalidRequestError
from tokenloom.loading import hub
from tokenloom.text.adaptation import adapt_messages, adapt_tools, explain_documents, explain_tools
from tokenloom.text.conversation import Chat, Message, Tool, ToolCall
from tokenloom.text.formats import Formats
from tokenloom.text.jinja import TemplateRefusalError, run_template
from tokenloom.text.json_input import read_json
from tokenloom.text.media_parts import MediaPart, PictureTokens, without_separators
from tokenloom.text.sandbox import OverBudgetError
from tokenloom.text.template_abilities import Abilities, InputForm, find_abilities, find_picture_form
from tokenloom.text.tiktoken_file import TIKTOKEN_FILE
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
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates read one or the other
_HARMONY_EFFORTS = {
    **dict.fromkeys(["none", "minimal", "low"], "low"),
    "medium": "medium",
    **dict.fromkeys(["high", "xhigh", "max"], "high"),
}
_TAG = re.compile(r"[<\[｜].*[>\]｜]", re.DOTALL)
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
    if not listed and (folder / "chat_template.json").exists():  # where models that also read pictures kept it
        listed = hub.read_json(folder / "chat_template.json").get("chat_template") or []
    templates = {"default": listed} if isinstance(listed, str) else {e["name"]: e["template"] for e in listed}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    return templates | {
        name: read_template_option(str(folder / file)) for name, file in files.items() if (folder / file).exists()
    }


class Rendered(msgspec.Struct, frozen=True):
    text: str  # for `Tokenizer.encode`, where control tokens that the messages spell out stay text
    resume_offsets: list[int]  # where later prompts are likely to part from this one
    pictures: list[MediaPart]  # in the text's order


class ChatTemplate:
    """A chat template, with what it accepts. Safe to share between threads."""

    def __init__(self, source: str, tokenizer: Tokenizer, formats: Formats) -> None:
        self.formats = formats
        self._source = source
        self._named_tokens = tokenizer.named_tokens
        self._sorts_tools = tokenizer.file == TIKTOKEN_FILE  # as Kimi's own tokeniser class does before it renders
        self._tokenizer = tokenizer
        self._escape, self._escape_trusted = self._escapers()
        try:
            self._can = find_abilities(self._apply, formats.calls[0].trigger)
        except OverBudgetError:  # each request will say so
            self._can = Abilities()
        if not self._can.writes_trigger:
            logger.warning(
                "The chat template writes tool calls in a form that the parser does not read, so calls may come back "
                "as text. --tool-call-parser chooses another parser."
            )

    def with_pictures(self, tokens: PictureTokens) -> "ChatTemplate":
        """This template, for a model that takes pictures."""
        template = copy.copy(self)
        template._escape, template._escape_trusted = self._escapers(tokens.placeholder)
        with contextlib.suppress(OverBudgetError):  # each request will say so
            form = find_picture_form(self._apply, self._can.form, tokens)
            template._can = msgspec.structs.replace(self._can, form=form)
        return template

    def _escapers(self, placeholder: str = "") -> tuple[Callable[[str], str], Callable[[str], str]]:
        """One for any text, and one for the operator's and the model's, which may hold tags of calls and reasoning."""
        tokenizer, formats = self._tokenizer, self.formats
        markup = {text for text in tokenizer.added_ids if _TAG.fullmatch(text) and text in "".join(formats.markup)}
        control = markup | {
            text
            for text, token_id in tokenizer.added_ids.items()
            if token_id in tokenizer.special_ids or (_TAG.fullmatch(text) and text in self._source + placeholder)
        }
        return tokenizer.escaper(control), tokenizer.escaper(control if formats.has_frames else control - markup)

    def render(self, chat: Chat, find_resume_offsets: bool) -> Rendered:
        tools = [
            Tool(self._escape(tool.name), *_escaped([tool.description, tool.parameters], self._escape))
            for tool in chat.tools
        ]
        variables = self._variables(chat)
        notes = []
        if chat.documents and not self._can.documents:
            notes.append(explain_documents(_escaped(chat.documents, self._escape)))
        # Clients send an effort unasked, and some templates refuse the levels that they do not know.
        settings = [variables]
        if "reasoning_effort" in variables.keys() - chat.template_kwargs.keys():
            settings.append({name: value for name, value in variables.items() if name != "reasoning_effort"})
        # A template that fails on one tool's schema must not end the conversation: the tools are then explained.
        offers = [(adapt_tools(tools, self._can), notes)] if self._can.tools or not tools else []
        if tools:
            offers.append(([], [*notes, explain_tools(tools, self.formats.calls[0])]))
        reason = ""
        for shown, notes in offers:
            escaped = [self._escape_message(message) for message in chat.messages]
            messages = adapt_messages(escaped, notes, self._can, self.formats.calls[0])
            for given in settings:
                try:
                    text = self._apply(self._can.form, messages, shown, **given)
                except TemplateRefusalError as error:
                    reason = str(error)
                except OverBudgetError:
                    message = "The model's chat template takes too much time or memory for this conversation."
                    raise InvalidRequestError(message, "messages") from None
                else:
                    offsets = self._resume_offsets(text, messages, shown, given) if find_resume_offsets else []
                    return Rendered(text, offsets, [picture for message in messages for picture in message.media])
        raise InvalidRequestError(f"The model's chat template refused this conversation: {reason}", "messages")

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """What the template gets besides messages and tools."""
        for name in chat.template_kwargs.keys() & _RESERVED_KWARGS:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        variables: dict[str, Any] = {
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }
        if chat.thinking is not None:
            given = (chat.template_kwargs[name] for name in _THINKING_SWITCHES if name in chat.template_kwargs)
            variables |= dict.fromkeys(_THINKING_SWITCHES, next(given, chat.thinking))
        if chat.reasoning_effort:
            variables["reasoning_effort"] = chat.reasoning_effort
        if chat.documents:
            if "documents" in chat.template_kwargs:
                raise InvalidRequestError("Give documents once: not also in chat_template_kwargs.", "documents")
            variables["documents"] = chat.documents
            if "doc_id" in self._source:  # Granite's template cites them by it
                variables["documents"] = [{"doc_id": number} | one for number, one in enumerate(chat.documents, 1)]
        variables |= chat.template_kwargs
        if self.formats.is_harmony and (effort := variables.pop("reasoning_effort", None)) is not None:
            if str(effort) not in _HARMONY_EFFORTS:
                message = f"reasoning_effort must be one of {', '.join(_HARMONY_EFFORTS)}."
                raise InvalidRequestError(message, "reasoning_effort")
            variables["reasoning_effort"] = _HARMONY_EFFORTS[effort]
        return {name: _escaped(value, self._escape) for name, value in variables.items()}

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
            with contextlib.suppress(
                TemplateRefusalError, OverBudgetError
            ):  # a template's refusal only costs a cache hit
                offsets.add(_shared_length(text, self._apply(self._can.form, conversation, tools, **settings)))
        return sorted(offsets)

    def _escape_message(self, message: Message) -> Message:
        escape = self._escape_trusted if message.role in ("system", "assistant") else self._escape
        calls = [
            ToolCall(*_escaped([call.id, call.name, _arguments_object(call.arguments)], self._escape))
            for call in message.tool_calls
        ]
        content = escape(without_separators(message.content) if message.media else message.content)
        reasoning, call_id, name = map(self._escape, (message.reasoning, message.tool_call_id, message.name))
        return Message(message.role, content, reasoning, calls, call_id, name, message.media)

    def _apply(self, form: InputForm, messages: list[Message], tools: list[Tool], /, **variables: Any) -> str:
        listed = [{"type": "function", "function": tool.definition()} for tool in tools]
        if self._sorts_tools:
            listed = json.loads(json.dumps(listed, sort_keys=True))
        variables = self._named_tokens | variables | {"tools": listed if listed or form.tool_list else None}
        return run_template(self._source, list(map(form.message, messages)), variables)


def _shared_length(one: str, other: str) -> int:
    """The length of the common prefix. By bisection, since a loop over characters would hold the GIL for long."""
    return bisect.bisect_left(range(len(other)), True, key=lambda last: not one.startswith(other[: last + 1]))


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
    return [_escaped(item, escape) for item in value] if isinstance(value, list | tuple) else value
