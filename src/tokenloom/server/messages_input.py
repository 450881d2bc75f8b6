"""Reads the turns and tools of Anthropic's Messages as a conversation."""

from typing import Literal

import msgspec

from tokenloom.server.exchange import Json
from tokenloom.text.conversation import Message, Tool, ToolCall, announce_tools
from tokenloom.text.messages import Content, content_text, convert


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class ToolUse(msgspec.Struct):
    id: str
    name: str
    input: Json | None = None


class ToolResult(msgspec.Struct):
    tool_use_id: str
    content: Content = None
    is_error: bool | None = None


class MessagesTool(msgspec.Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_custom(self) -> bool:
        """Tools of other types are Anthropic's own, and come without a schema."""
        return self.type in (None, "custom")

    def read(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict)


class ChangedTool(msgspec.Struct):
    name: str = ""
    definition: MessagesTool | None = None


class MessagesToolbox:
    """A request's tools. A deferred one is not listed at the prompt's head, but where the conversation loads it."""

    def __init__(self, declared: list[MessagesTool]) -> None:
        own = [tool for tool in declared if tool.is_custom]
        needs_hosted_search = any((tool.type or "").startswith("tool_search") for tool in declared)
        can_defer = not needs_hosted_search and not all(tool.defer_loading for tool in own)
        self.tools = [tool.read() for tool in own if not (can_defer and tool.defer_loading)]
        self.late_tools = {tool.name: tool.read() for tool in own if can_defer and tool.defer_loading}

    def spelled_out(self, block: Json | str, where: str) -> Json | str:
        """A block about a tool as text, and any other as it is."""
        if isinstance(block, str) or block.get("type") not in ("tool_reference", "tool_addition", "tool_removal"):
            return block
        changed = convert(block.get("tool", {"name": block.get("tool_name")}), ChangedTool, where)
        name = changed.definition.name if changed.definition else changed.name
        if changed.definition and changed.definition.is_custom:
            self.late_tools[name] = changed.definition.read()
        if block["type"] != "tool_removal":
            if name in self.late_tools:
                return announce_tools([self.late_tools[name]])
            if any(tool.name == name for tool in self.tools):
                return f"You can call the tool {name}."
        return f"The tool {name} is not available."


def read_turn(turn: Turn, toolbox: MessagesToolbox, where: str) -> list[Message]:
    """A user's turn holds the tools' results too. They become messages of their own, ahead of its text."""
    if isinstance(turn.content, str):
        return [Message(turn.role, turn.content)]
    results, parts, message = [], [], Message(turn.role)
    for index, block in enumerate(turn.content):
        kind, place = str(block.get("type")), f"{where}[{index}]"
        if kind == "tool_result":
            result = convert(block, ToolResult, place)
            if isinstance(result.content, list):
                result.content = [toolbox.spelled_out(part, place) for part in result.content]
            text = ("Error: " if result.is_error else "") + content_text(result.content, is_tool_result=True)
            results.append(Message("tool", text, tool_call_id=result.tool_use_id))
        elif kind == "tool_use":
            use = convert(block, ToolUse, place)
            message.tool_calls.append(ToolCall(use.id, use.name, use.input))
        elif kind == "thinking":
            message.reasoning += convert(block.get("thinking"), str, f"{place}.thinking")
        elif kind == "text" or turn.role != "assistant":  # the rest is what only Anthropic's models and tools write
            parts.append(toolbox.spelled_out(block, place))
    message.content = content_text(parts)
    return [*results, message] if parts or not results else results
