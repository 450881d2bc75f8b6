"""Reads the items and tools of OpenAI's Responses as a conversation."""

from typing import Any, Literal

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.server.bodies import check_direct_caller
from tokenloom.server.encoding import Json
from tokenloom.server.limits import check_limit
from tokenloom.text.conversation import Message, Tool, ToolCall, announce_tools
from tokenloom.text.media_parts import MediaPart
from tokenloom.text.messages import Content, content_text, convert, read_content, read_role

CUSTOM_PARAMETER = "input"


class CustomToolFormat(msgspec.Struct):
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(msgspec.Struct):
    type: str = "function"
    name: str | None = None
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomToolFormat | None = None
    tools: "list[ResponsesTool] | None" = None
    allowed_callers: list[str] | None = None
    mode: Literal["auto", "none", "required"] = "auto"  # tool_choice has this shape too


class ClientTool(msgspec.Struct, frozen=True):
    """The client's tool behind the function that the model sees."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ResponsesToolbox:
    """A request's tools, as flat functions: a namespace becomes a prefix, and a custom tool takes one string."""

    def __init__(self, declared: list[ResponsesTool], max_tools: int) -> None:
        self._max_tools = max_tools
        self.tools: list[Tool] = []
        self.late_tools: list[Tool] = []
        self._client_tools: dict[str, ClientTool] = {}
        self._by_own_name: dict[str, set[ClientTool]] = {}
        self.add(declared)

    def add(self, declared: list[ResponsesTool]) -> list[Message]:
        """The first tools are the template's to list. Later ones get a message, which leaves the cache intact."""
        tools: list[Tool] = []
        for tool in declared:
            is_namespace = tool.type == "namespace"
            members = (tool.tools or []) if is_namespace else [tool]
            own = [member for member in members if member.type in ("function", "custom")]  # OpenAI hosts the others
            count = len(self.tools) + len(self.late_tools) + len(tools) + len(own)
            check_limit("The number of tools", count, self._max_tools, "tools")
            flat = [self._flatten(member, tool.name if is_namespace else None) for member in own]
            if is_namespace and tool.description and flat:  # said once, with the first member
                flat[0].description = f"{tool.description}\n\n{flat[0].description or ''}".rstrip()
            tools += flat
        if self.tools and tools:
            self.late_tools += tools
            return [Message("system", announce_tools(tools))]
        self.tools += tools
        return []

    def _flatten(self, tool: ResponsesTool, namespace: str | None) -> Tool:
        if not tool.name:
            raise InvalidRequestError("Each tool needs a name, at its top level in this API.", "tools")
        check_direct_caller(tool.name, tool.allowed_callers)
        name = flat_name(tool.name, namespace)
        self._client_tools[name] = client_tool = ClientTool(tool.name, namespace, tool.type == "custom")
        self._by_own_name.setdefault(tool.name, set()).add(client_tool)
        if tool.type == "function":
            return Tool(name, tool.description, tool.parameters, tool.strict)
        about = "The tool's whole input, as plain text."
        if tool.format and tool.format.definition:
            about += f" It must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
        properties = {CUSTOM_PARAMETER: {"type": "string", "description": about}}
        schema = {"type": "object", "properties": properties, "required": [CUSTOM_PARAMETER]}
        return Tool(name, tool.description, schema)

    def client_tool(self, name: str) -> ClientTool:
        """Models sometimes leave the namespace out. A name that fits no tool is the client's to refuse."""
        matches = self._by_own_name.get(name, set())
        return self._client_tools.get(name) or (next(iter(matches)) if len(matches) == 1 else ClientTool(name))

    def chosen_name(self, choice: ResponsesTool) -> str:
        if choice.type not in ("function", "custom"):
            raise InvalidRequestError(f"tool_choice of type {choice.type} is not supported.", "tool_choice")
        client_tool = self.client_tool(flat_name(choice.name or "", choice.namespace))
        return flat_name(client_tool.name, client_tool.namespace)


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class _MessageItem(msgspec.Struct):
    role: str
    content: Content


class _ReasoningItem(msgspec.Struct):
    content: Content = None
    summary: Content = None


class _CallItem(msgspec.Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None


class _ResultItem(msgspec.Struct):
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Content = None


class _ModelTurn(msgspec.Struct):
    """The items that the model wrote in one turn."""

    texts: list[str] = []
    reasoning: list[str] = []
    calls: list[ToolCall] = []
    media: list[MediaPart] = []

    def message(self) -> Message:
        return Message("assistant", "\n".join(self.texts), "".join(self.reasoning), self.calls, media=self.media)


def read_items(items: list[Json], toolbox: ResponsesToolbox) -> list[Message]:
    """The items of one turn of the model, its reasoning, text and calls, become one message."""
    turns: list[Message | _ModelTurn] = []

    def model_turn(is_reasoning: bool = False) -> _ModelTurn:
        last = turns[-1] if turns else None
        if not isinstance(last, _ModelTurn) or (is_reasoning and last.texts):
            turns.append(last := _ModelTurn())
        return last

    for index, item in enumerate(items):
        kind, where = str(item.get("type") or "message"), f"input[{index}]"
        if kind == "message":
            message = convert(item, _MessageItem, where)
            read = read_content(read_role(message.role), message.content)
            if read.role == "assistant":
                model_turn().texts.extend([read.content] if read.content else [])
                model_turn().media.extend(read.media)
            else:
                turns.append(read)
        elif kind == "reasoning":
            reasoning = convert(item, _ReasoningItem, where)
            if text := content_text(reasoning.content or reasoning.summary):
                model_turn(is_reasoning=True).reasoning.append(text)
        elif kind in ("function_call", "custom_tool_call"):
            call = convert(item, _CallItem, where)
            arguments: Any = call.arguments if kind == "function_call" else {CUSTOM_PARAMETER: call.input or ""}
            model_turn().calls.append(ToolCall(call.call_id, flat_name(call.name, call.namespace), arguments))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = convert(item, _ResultItem, where)
            name = flat_name(result.name, result.namespace) if result.name else ""
            read = read_content("tool", result.output)
            turns.append(msgspec.structs.replace(read, tool_call_id=result.call_id or "", name=name))
        elif kind in ("additional_tools", "tool_search_output"):
            turns += toolbox.add(convert(item.get("tools") or [], list[ResponsesTool], f"{where}.tools"))
        elif not _is_of_hosted_tool(kind):
            raise InvalidRequestError(f"Input items of type {kind} are not supported.", where)
    return [turn.message() if isinstance(turn, _ModelTurn) else turn for turn in turns]


def _is_of_hosted_tool(kind: str) -> bool:
    return kind.endswith(("_call", "_output")) or kind.startswith("mcp_")
