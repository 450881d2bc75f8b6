"""A conversation, in the one form that every API's messages are translated to."""

from collections.abc import Collection, Iterable
from typing import Any, Literal

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.text.formats import to_json
from tokenloom.text.media_parts import MEDIA_MARK, MediaPart


class ToolCall(msgspec.Struct):
    id: str
    name: str
    arguments: Any  # an object, or JSON text


class Message(msgspec.Struct):
    role: str  # system, user, assistant or tool
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    name: str = ""
    media: list[MediaPart] = []  # one for each MEDIA_MARK in the content

    def with_only(self, kinds: Collection[str], reason: str) -> "Message":
        """Refuses media of other kinds. A tool's becomes a notice instead, lest an error end an agent's run."""
        if not (unread := [part.kind for part in self.media if part.kind not in kinds]):
            return self
        if self.role != "tool":
            raise InvalidRequestError(f"Content of type {unread[0]} is not supported: {reason}.", "content")
        first, *texts = self.content.split(MEDIA_MARK)
        marks = [MEDIA_MARK if part.kind in kinds else f"[{part.name} left out: {reason}]" for part in self.media]
        content = first + "".join(mark + text for mark, text in zip(marks, texts, strict=True))
        kept = [part for part in self.media if part.kind in kinds]
        return msgspec.structs.replace(self, content=content, media=kept)


class Tool(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def definition(self) -> dict[str, Any]:
        """The tool as the model sees it. Templates fail on a missing field, so each has a value."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"name": self.name, "description": self.description or "", "parameters": parameters}


def announce_tools(tools: Iterable[Tool]) -> str:
    """A text that lists tools, for those that the template does not show."""
    return "\n".join(["You can call these tools:", *(to_json(tool.definition()) for tool in tools)])


class Chat(msgspec.Struct, kw_only=True):
    messages: list[Message]
    tools: list[Tool] = []
    late_tools: list[Tool] = []  # announced in the messages, so that the prompt's head stays cached when one comes
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: list[str] | None = None  # narrows the choice, and leaves the prompt (and so the cache) as it is
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] = []  # for retrieval-augmented generation, each with a "text" and often a "title"
    template_kwargs: dict[str, Any] = {}
    processor_kwargs: dict[str, Any] = {}  # for the model's image processor
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if not self.messages:
            raise InvalidRequestError("The conversation is empty: it needs at least one message.", "messages")
        if self.continue_final_message and (self.messages[-1].media or self.messages[-1].tool_calls):
            raise InvalidRequestError("A message that the model continues can hold only text.", "messages")
        names = {tool.name for tool in self.all_tools}
        if "" in names:
            raise InvalidRequestError("Each tool needs a name.", "tools")
        for name in set(self.allowed_tools or ()) - names:
            raise InvalidRequestError(f"tool_choice names {name}, which is not among the tools.", "tool_choice")
        if self.tool_choice == "required" and not self.callable_tools:
            raise InvalidRequestError("tool_choice requires a call, but there is no tool to call.", "tool_choice")

    @property
    def all_tools(self) -> list[Tool]:
        return self.tools + self.late_tools

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.all_tools if self.allowed_tools is None or tool.name in self.allowed_tools]

    @property
    def constrains_calls(self) -> bool:
        """Whether the tools need a grammar. Otherwise the model writes freely, at no cost."""
        is_narrowed = self.allowed_tools is not None
        return self.tool_choice == "required" or any(is_narrowed or tool.strict for tool in self.callable_tools)
