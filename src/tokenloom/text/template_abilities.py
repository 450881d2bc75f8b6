"""Finds out what a chat template accepts, by rendering small probe conversations."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenloom.text.conversation import Message, Tool, ToolCall
from tokenloom.text.formats import to_json
from tokenloom.text.jinja import TemplateRefusalError
from tokenloom.text.media_parts import MEDIA_MARK, MediaPart, PictureTokens


class InputForm(msgspec.Struct, frozen=True):
    """How a template wants its input, where templates differ."""

    parts_roles: frozenset[str] = frozenset()  # whose content must be a list of parts
    reasoning_part: bool = False  # reasoning is a part of the content, and no field
    arguments_text: bool = False  # a call's arguments are JSON text, and no object
    tool_list: bool = False  # `tools` must be a list, even without tools
    picture_roles: frozenset[str] = frozenset()  # whose pictures the template writes, given as parts
    gathering_roles: frozenset[str] = frozenset()  # those of them whose texts it puts together, apart from the pictures
    placeholder: str = ""  # what the other roles' text gets for a picture

    def message(self, message: Message) -> dict[str, Any]:
        """A message as the template reads it. Templates test for a key's presence, so empty fields are left out."""
        text = message.content.replace(MEDIA_MARK, self.placeholder)
        has_picture_parts = bool(message.media) and message.role in self.picture_roles
        parts = self._parts_with_pictures(message) if has_picture_parts else [{"type": "text", "text": text}]
        content: str | list[dict[str, str]] = text
        if message.reasoning and self.reasoning_part:
            content = [{"type": "thinking", "thinking": message.reasoning}, *parts]
        elif has_picture_parts or message.role in self.parts_roles:
            content = parts
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
            for call in message.tool_calls
            for arguments in [to_json(call.arguments) if self.arguments_text else call.arguments]
        ]
        optional = {
            **dict.fromkeys(["reasoning_content", "reasoning", "thinking"], message.reasoning),
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}

    def _parts_with_pictures(self, message: Message) -> list[dict[str, str]]:
        texts = message.content.split(MEDIA_MARK)
        if message.role in self.gathering_roles:  # texts that came to touch could spell a control token between them
            texts = ["\n".join(filter(None, texts)), *[""] * len(message.media)]
        parts = [part for text in texts for part in ({"type": "text", "text": text}, {"type": "image"})][:-1]
        return [part for part in parts if part.get("text") != ""]


class Abilities(msgspec.Struct, frozen=True, kw_only=True):
    """What a template shows as it comes. The defaults are those of one that needs no help."""

    form: InputForm = InputForm()
    system: bool = True
    late_system: bool = True
    repeated_users: bool = True
    repeated_answers: bool = True
    first_answer: bool = True
    first_call: bool = True  # Llama's takes the first message for the user's, and puts the tools into it
    no_user: bool = True  # a conversation without a user's message
    empty_answer: bool = True
    documents: bool = True
    tools: bool = True
    references: bool = True  # in a tool's schema
    root_references: bool = True  # where a tool's schema has no `properties` of its own
    typed_defaults: bool = True  # a default that is no string, beside an enum
    calls: bool = True
    parallel_calls: bool = True
    results: bool = True
    lone_results: bool = True  # that follow no call
    user_after_result: bool = True
    text_beside_reasoning: bool = True
    keeps_reasoning: bool = True  # once the next question has come
    writes_trigger: bool = True  # its calls start as the parser expects


Render = Callable[..., str]  # (form, messages, tools, **variables)

_SYSTEM, _USER, _AGAIN = Message("system", "@s"), Message("user", "@u"), Message("user", "@v")
_ANSWER = Message("assistant", "@a")
_CALLS = [ToolCall(f"00000000{index}", "probe", {"x": f"@c{index}"}) for index in range(2)]
_RESULTS = [Message("tool", f"@r{index}", tool_call_id=call.id, name="probe") for index, call in enumerate(_CALLS)]
_CALL = Message("assistant", tool_calls=_CALLS[:1])
_REASONED = [_USER, replace(_CALL, reasoning="@b"), _RESULTS[0]]


def _tool(parameter: dict[str, Any], **more: Any) -> list[Tool]:
    return [Tool("probe", "@t", {"type": "object", "properties": {"x": parameter | {"description": "x"}}, **more})]


_TOOLS = _tool({"type": "string"})


class _Prober:
    def __init__(self, render: Render) -> None:
        self.form = InputForm()
        self._render = render

    def shows(self, messages: list[Message], *expected: str, tools: list[Tool] | None = None, **variables: Any) -> bool:
        """Whether the template renders these messages, with the expected texts in their order."""
        for offered in (_TOOLS, []) if tools is None else (tools,):  # some refuse all tools, and some need them
            try:
                text = self._render(self.form, messages, offered, **variables)
            except TemplateRefusalError:
                continue
            places = [text.find(mark) for mark in expected]
            return -1 not in places and places == sorted(places)
        return False

    def try_form(self, change: dict[str, Any], messages: list[Message], *expected: str, **options: Any) -> None:
        """Change the input's form, if the template shows these messages only then."""
        if not self.shows(messages, *expected, **options):
            before, self.form = self.form, replace(self.form, **change)
            if not self.shows(messages, *expected, **options):
                self.form = before

    def find_form(self) -> None:
        roles = frozenset(["system", "user", "assistant", "tool"])
        self.try_form({"parts_roles": roles}, [_USER], "@u")
        for role, messages, mark in [
            ("assistant", [_USER, _ANSWER, _AGAIN], "@a"),
            ("system", [_SYSTEM, _USER], "@s"),
            ("tool", [_USER, _CALL, _RESULTS[0]], "@r0"),
        ]:
            self.try_form({"parts_roles": self.form.parts_roles ^ {role}}, messages, mark)
            if role in self.form.parts_roles and self.shows(messages, "'type': 'text'"):  # it printed the list
                self.form = replace(self.form, parts_roles=self.form.parts_roles - {role})
        self.try_form({"tool_list": True}, [_USER], "@u", tools=[])
        self.try_form({"arguments_text": True}, [_USER, _CALL, _RESULTS[0]], "@c0")
        before = self.form
        self.try_form({"reasoning_part": True}, _REASONED, "@b")
        if self.form != before and any(self.shows(_REASONED, f"{q}type{q}: {q}thinking{q}") for q in "'\""):
            self.form = before


def find_picture_form(render: Render, form: InputForm, tokens: PictureTokens) -> InputForm:
    """`form`, with the roles in which the template itself writes a picture's token."""
    prober = _Prober(render)
    form = replace(form, placeholder=tokens.placeholder)
    for before, message, after in [
        ([], _USER, []),
        ([], _SYSTEM, [_USER]),
        ([_USER], _ANSWER, [_AGAIN]),
        ([_USER, _CALL], _RESULTS[0], []),
    ]:
        pictured = replace(message, content=f"@p{MEDIA_MARK}@q", media=[MediaPart("image", {})])
        messages = [*before, pictured, *after]
        prober.form = replace(form, picture_roles=form.picture_roles | {message.role})
        if prober.shows(messages, "@p", tokens.token, "@q"):
            form = prober.form
        elif prober.shows(messages, tokens.token) and prober.shows(messages, "@p", "@q"):
            form = replace(prober.form, gathering_roles=form.gathering_roles | {message.role})
    return form


def find_abilities(render: Render, trigger: str) -> Abilities:
    """`trigger` is the tag with which the parser expects calls to start."""
    prober = _Prober(render)
    prober.find_form()
    shows, result = prober.shows, _RESULTS[0]
    takes_calls = shows([_USER, _CALL, result], "@c0")
    called = _CALL if takes_calls else _ANSWER
    referring = _tool({"$ref": "#/$defs/y"}, **{"$defs": {"y": {"type": "string", "enum": ["@e"]}}})
    needs_user_for_tools = shows([_USER], "@t") and shows([_SYSTEM], tools=_TOOLS) and not shows([_SYSTEM], "@t")
    return Abilities(
        form=prober.form,
        system=shows([_SYSTEM, _USER, _ANSWER, _AGAIN], "@s", "@u"),  # some move or drop it
        late_system=shows([_USER, _ANSWER, _SYSTEM, _AGAIN], "@a", "@s", "@v"),
        repeated_users=shows([_USER, _AGAIN], "@u", "@v"),
        repeated_answers=shows([_USER, _ANSWER, Message("assistant", "@b"), _AGAIN], "@a", "@b"),
        first_answer=shows([_ANSWER, _USER], "@a", "@u"),
        first_call=not takes_calls or shows([_CALL, result, _ANSWER, _USER], "@c0"),
        no_user=shows([_SYSTEM], "@s", tools=[]) and not needs_user_for_tools,
        empty_answer=shows([_USER, Message("assistant"), _AGAIN]),
        documents=shows([_USER], "@d", tools=[], documents=[{"doc_id": 0, "title": "title", "text": "@d"}]),
        # OLMo 3's lists them only in its default system prompt.
        tools=shows([_USER], "@t") and (shows([_SYSTEM, _USER], "@t") or not shows([_SYSTEM, _USER])),
        references=shows([_USER], "@e", tools=referring),
        root_references=shows([_USER], "@e", tools=[Tool("probe", "@t", {"allOf": [{"properties": {"@e": {}}}]})]),
        typed_defaults=shows([_USER], tools=_tool({"type": "integer", "enum": [1, 2], "default": 1})),
        calls=takes_calls,
        parallel_calls=shows([_USER, Message("assistant", tool_calls=_CALLS), *_RESULTS], "@c0", "@c1"),
        results=shows([_USER, called, result], "@r0"),
        lone_results=shows([_USER, _ANSWER, Message("tool", "@r"), _ANSWER], "@r"),
        user_after_result=shows([_USER, called, result, _AGAIN], "@v"),
        text_beside_reasoning=shows([_USER, replace(_CALL, content="@a", reasoning="@b"), result]),
        keeps_reasoning=not shows(_REASONED, "@b") or shows([*_REASONED, _AGAIN], "@b"),
        writes_trigger=not takes_calls or shows([_USER, _CALL, result], trigger),
    )
