"""Reads messages and tools as OpenAI's Chat Completions writes them, and the content parts that all APIs share."""

from typing import Any, TypeVar

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.text.conversation import Message, Tool, ToolCall
from tokenloom.text.media_parts import MEDIA_MARK, PICTURE_KINDS, MediaPart

T = TypeVar("T")
Content = str | list[dict[str, Any] | str] | None

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
}
_UNTYPED_KINDS = (*PICTURE_KINDS, "audio_url", "input_audio", "video_url", "image_embeds")  # vLLM needs no "type"
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(msgspec.Struct):
    function: FunctionCall
    id: str | None = None


class ChatMessage(msgspec.Struct):
    role: str
    content: Content = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    function_call: FunctionCall | None = None  # the older form of one call
    refusal: str | None = None
    audio: Any = None
    tools: Any = None


class ChatTool(msgspec.Struct):
    type: str = "function"
    function: Tool | None = None


def convert(value: Any, shape: type[T], name: str = "") -> T:
    """Check plain data against a type. The error names the field, below `name`.

    3.0 and "3" count as 3, as they do in vLLM: tables that are exported to JSON write numbers so.
    """
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, InvalidRequestError):
            raise error.__cause__ from None
        problem, _, path = str(error).partition(" - at `")
        where = (name + path.rpartition("$")[2].rstrip("`")).lstrip(".")
        raise InvalidRequestError(f"{where or 'The request'} is not valid: {problem}.", where or None) from None


def read_message(message: ChatMessage) -> Message:
    role = read_role(message.role)
    if message.audio:
        raise InvalidRequestError("A message's audio is not supported: Tokenloom reads no audio.", "audio")
    if message.tools:
        raise InvalidRequestError("A message's tools are not supported: list them in the request's tools.", "tools")
    calls = message.tool_calls or ([ChatToolCall(message.function_call)] if message.function_call else [])
    read = read_content(role, message.content)
    return Message(
        role,
        read.content or message.refusal or "",
        message.reasoning or message.reasoning_content or "",
        [ToolCall(call.id or "", call.function.name, call.function.arguments) for call in calls],
        message.tool_call_id or "",
        message.name or "",
        read.media,
    )


def read_role(role: str) -> str:
    if role not in _ROLES:
        raise InvalidRequestError(f"{role!r} is not a role. Use system, developer, user, assistant or tool.", "role")
    return {"developer": "system", "function": "tool", "ipython": "tool"}.get(role, role)


def read_tool(tool: ChatTool) -> Tool:
    if tool.type != "function":
        raise InvalidRequestError(f"Tools of type {tool.type} are not supported here: only function tools.", "tools")
    if tool.function is None:
        raise InvalidRequestError('A tool needs a "function" object, with its name and parameters.', "tools")
    return tool.function


def read_content(role: str, content: Content) -> Message:
    """Keeps media of every kind, since only the session knows what the model reads."""
    if content is None and role == "user":
        raise InvalidRequestError("A user's message needs content.", "content")
    message = Message(role)
    message.content = _joined_parts(content, message)
    return message


def content_text(content: Content) -> str:
    """A content that can hold nothing but text."""
    return read_content("assistant", content).with_only((), "only text can stand here").content


def _joined_parts(content: Content, message: Message) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(_part_text(part, message) for part in content)


def _part_text(part: dict[str, Any] | str, message: Message) -> str:
    """Media is added to the message, and leaves its mark."""
    if isinstance(part, str):
        return part
    kind = str(part.get("type") or next((name for name in _UNTYPED_KINDS if part.get(name) is not None), "text"))
    if kind in _TEXT_KEYS:
        return convert(part.get(_TEXT_KEYS[kind]), str, f"The {_TEXT_KEYS[kind]} of a content part")
    source, is_tool_result = part.get("source"), message.role == "tool"
    if isinstance(citations := part.get("citations"), dict) and citations.get("enabled") and not is_tool_result:
        raise InvalidRequestError(f"citations are not supported: leave them out of the {kind}.", "citations")
    if kind == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        body = source.get("data" if source["type"] == "text" else "content")
        parts = convert([body] if isinstance(body, str) else body, list[dict[str, Any] | str], "A document's source")
        text = _joined_parts(parts, message)
        return "\n".join([*(str(part[key]) for key in ("title", "context") if part.get(key)), text])
    if kind == "search_result":
        found = convert(part.get("content"), list[dict[str, Any] | str], "The content of a search result")
        return f"{part.get('title', '')} ({part.get('source', '')})\n{_joined_parts(found, message)}"
    message.media.append(MediaPart(kind, part))
    return MEDIA_MARK
