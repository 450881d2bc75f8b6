"""A conversation, in the one form that every API's messages are translated to."""

from typing import Any, Literal

import msgspec

from tokenloom.core.errors import InvalidRequestError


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


class Tool(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Chat(msgspec.Struct, kw_only=True):
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: list[str] | None = None  # narrows the choice, and leaves the prompt (and so the cache) as it is
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    reasoning_effort: str | None = None
    template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if not self.messages:
            raise InvalidRequestError("The conversation is empty: it needs at least one message.", "messages")
        names = {tool.name for tool in self.tools}
        if "" in names:
            raise InvalidRequestError("Each tool needs a name.", "tools")
        for name in set(self.allowed_tools or ()) - names:
            raise InvalidRequestError(f"tool_choice names {name}, which is not among the tools.", "tool_choice")
        if self.tool_choice == "required" and not self.callable_tools:
            raise InvalidRequestError("tool_choice requires a call, but there is no tool to call.", "tool_choice")

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.tools if self.allowed_tools is None or tool.name in self.allowed_tools]

    @property
    def constrains_calls(self) -> bool:
        """Whether the tools need a grammar. Otherwise the model writes freely, at no cost."""
        is_narrowed = self.allowed_tools is not None
        return self.tool_choice == "required" or any(is_narrowed or tool.strict for tool in self.callable_tools)
