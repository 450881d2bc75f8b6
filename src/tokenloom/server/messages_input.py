"""Reads the turns and tools of Anthropic's Messages as a conversation."""

import base64
import contextlib
from typing import Literal

import msgspec
from msgspec.structs import replace

from tokenloom.core.errors import InvalidRequestError
from tokenloom.server.bodies import check_direct_caller
from tokenloom.server.encoding import Json
from tokenloom.text.conversation import Message, Tool, ToolCall, announce_tools
from tokenloom.text.formats import to_json
from tokenloom.text.messages import Content, convert, read_content

_SEALED = "reasoning:"


class TurnConfig(msgspec.Struct):
    effort: str | None = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] | None = None
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: TurnConfig | None = None


class ToolUse(msgspec.Struct):
    id: str
    name: str
    input: Json | None = None


class ToolResult(msgspec.Struct):
    tool_use_id: str
    content: Content = None
    is_error: bool | None = None
    status: str | None = None


class MessagesTool(msgspec.Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: list[Json] | None = None
    allowed_callers: list[str] | None = None

    @property
    def is_custom(self) -> bool:
        """Tools of other types are Anthropic's own, and come without a schema."""
        return self.type in (None, "custom")

    def read(self) -> Tool:
        check_direct_caller(self.name, self.allowed_callers)
        examples = [f"Example input: {to_json(example)}" for example in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples])) if examples else self.description
        return Tool(self.name, description, self.input_schema, self.strict)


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
        self._shown = {tool.name for tool in self.tools}

    def spelled_out(self, block: Json | str, where: str) -> Json | str:
        """A block about a tool as text, and any other as it is."""
        if isinstance(block, str) or block.get("type") not in ("tool_reference", "tool_addition", "tool_removal"):
            return block
        changed = convert(block.get("tool", {"name": block.get("tool_name")}), ChangedTool, where)
        name = changed.definition.name if changed.definition else changed.name
        if changed.definition and changed.definition.is_custom:
            self.late_tools[name] = changed.definition.read()
            self._shown.discard(name)
        if block["type"] != "tool_removal":
            if name in self._shown:
                return f"You can call the tool {name}."
            if name in self.late_tools:
                self._shown.add(name)
                return announce_tools([self.late_tools[name]])
        return f"The tool {name} is not available."


def read_turn(turn: Turn, toolbox: MessagesToolbox, where: str) -> list[Message]:
    """A user's turn holds the tools' results too. They become messages of their own, ahead of its text."""
    if turn.role == "system" and not turn.content:  # it only changes the effort
        return []
    if not isinstance(turn.content, list):
        return [read_content(turn.role, turn.content)]
    results, parts, reasoning, calls = [], [], [], []
    for index, block in enumerate(turn.content):
        kind, place = str(block.get("type")), f"{where}[{index}]"
        if kind == "tool_result":
            result = convert(block, ToolResult, place)
            if isinstance(result.content, list):
                result.content = [toolbox.spelled_out(part, place) for part in result.content]
            has_failed = result.is_error or result.status == "failed"
            read = read_content("tool", result.content)
            text = ("Error: " if has_failed else "") + read.content
            results.append(replace(read, content=text, tool_call_id=result.tool_use_id))
        elif kind == "tool_use":
            use = convert(block, ToolUse, place)
            calls.append(ToolCall(use.id, use.name, use.input))
        elif kind == "thinking":
            thinking = convert(block.get("thinking"), str, f"{place}.thinking")
            reasoning.append(thinking or _unsealed(str(block.get("signature"))))
        elif kind == "compaction":
            raise InvalidRequestError("Blocks of type compaction are not supported: send the summary as text.", place)
        elif kind in ("text", "image") or turn.role != "assistant":  # only Anthropic's models and tools write the rest
            parts.append(toolbox.spelled_out(block, place))
    message = replace(read_content(turn.role, parts), reasoning="".join(reasoning), tool_calls=calls)
    return [*results, message] if parts or not results else results


def sealed(reasoning: str) -> str:
    """The signature of a thinking block whose text is omitted. It carries the text to the next turn, unencrypted."""
    return _SEALED + base64.b64encode(reasoning.encode()).decode()


def _unsealed(signature: str) -> str:
    """Another server's signature holds nothing that we can read."""
    if signature.startswith(_SEALED):
        with contextlib.suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_SEALED)).decode()
    return ""
