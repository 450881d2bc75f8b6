"""Rewrites a conversation and its tools into what a chat template accepts, so that nothing is refused or lost.

Nothing moves to an earlier place, so a longer conversation keeps the shorter one's prefix in the cache.
"""

import collections
import contextlib
from typing import Any

from msgspec.structs import replace

from tokenloom.core.errors import InvalidRequestError
from tokenloom.text import schemas
from tokenloom.text.conversation import Message, Tool, ToolCall, announce_tools
from tokenloom.text.formats import CallSyntax, to_json
from tokenloom.text.template_abilities import Abilities

_INLINING_BUDGET = 20_000  # for all of a request's tools


def adapt_messages(messages: list[Message], notes: list[str], can: Abilities, syntax: CallSyntax) -> list[Message]:
    """`notes` join the system prompt. The messages' calls are changed in place."""
    leading = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    instructions = [*(message.content for message in messages[:leading]), *notes]
    rest = _link_results(messages[leading:], syntax.history_id)
    if can.calls and not can.parallel_calls:
        rest = _one_call_a_turn(rest)
    media = [part for message in messages[:leading] for part in message.media]
    opening = Message("system" if can.system else "user", "\n\n".join(instructions), media=media)
    turns = [[opening]] if instructions else []
    if can.system and not can.no_user and all(message.role != "user" for message in rest):
        turns.append([Message("user")])
    awaits_result = False
    for index, original in enumerate(rest, 1):
        message = _adapt_message(original, can, syntax, awaits_result)
        awaits_result = bool(message.tool_calls) or (awaits_result and message.role == "tool")
        before = turns[-1][-1] if turns else Message("system")
        if message.role == "assistant":
            if not (can.empty_answer or message.content or message.tool_calls or index == len(rest)):
                continue
            if before.role == "system" and not (can.first_answer and (can.first_call or not message.tool_calls)):
                turns.append([Message("user")])
        elif message.role == "user" and before.tool_calls and not can.user_after_result:  # the call was interrupted
            call = before.tool_calls[0]
            turns.append([Message("tool", tool_call_id=call.id, name=call.name)])
        if turns and _must_join(turns[-1], message, original, can):
            turns[-1].append(message)
        else:
            turns.append([message])
    return list(map(_joined, turns))


def _adapt_message(message: Message, can: Abilities, syntax: CallSyntax, awaits_result: bool) -> Message:
    if message.role == "system" and not can.late_system:
        return Message("user", message.content, media=message.media)
    if message.role == "tool" and not (can.results and (awaits_result or can.lone_results)):
        return Message("user", f"<tool_response>\n{message.content}\n</tool_response>", media=message.media)
    if message.tool_calls and not can.calls:
        prefix = syntax.name_prefix  # with one, as in Kimi's format, the id stands in place of the name
        calls = syntax.write(
            (call.id.removeprefix(prefix) if prefix else call.name, call.arguments) for call in message.tool_calls
        )
        return replace(message, content="\n".join(filter(None, [message.content, calls])), tool_calls=[])
    if message.tool_calls and message.reasoning and not can.text_beside_reasoning:
        return replace(message, content="", reasoning="\n".join(filter(None, [message.reasoning, message.content])))
    return message


def _must_join(turn: list[Message], message: Message, original: Message, can: Abilities) -> bool:
    """Whether a message goes at the end of the turn before it."""
    role = turn[0].role
    if message.role == "assistant":
        return role == "assistant" and not turn[-1].tool_calls and not can.repeated_answers
    if message.role != "user":
        return False
    if role == "tool":  # an agent's reminder is no new question, at which reasoning and cache would be lost
        return not can.user_after_result or (original.role == "system" and not can.keeps_reasoning)
    return role == "user" and not can.repeated_users


def _joined(turn: list[Message]) -> Message:
    if len(turn) == 1:
        return turn[0]
    content = "\n\n".join(message.content for message in turn if message.content)
    reasoning = "\n\n".join(message.reasoning for message in turn if message.reasoning)
    media = [part for message in turn for part in message.media]
    return replace(turn[0], content=content, reasoning=reasoning, tool_calls=turn[-1].tool_calls, media=media)


class _OpenCalls:
    """The calls that await a result. Clients reuse ids, or send none, so an id may name several."""

    def __init__(self) -> None:
        self._queues: dict[tuple[str, str], collections.deque[tuple[int, ToolCall]]] = {}
        self._answered: set[int] = set()

    def add_turn(self, calls: list[ToolCall], first_number: int) -> None:
        queues: dict[tuple[str, str], collections.deque[tuple[int, ToolCall]]] = {}
        for number, call in enumerate(calls, first_number):
            for key in {(call.id, call.name), (call.id, ""), ("", call.name), ("", "")}:
                queues.setdefault(key, collections.deque()).append((number, call))
        self._queues |= queues

    def answer(self, result: Message) -> tuple[int, ToolCall] | None:
        """The first open call with this result's id and name, as far as it has them; failing that, the last one."""
        queue = self._queues.get((result.tool_call_id, result.name)) or self._queues.get((result.tool_call_id, ""))
        if not queue:
            return None
        while len(queue) > 1 and queue[0][0] in self._answered:
            queue.popleft()
        self._answered.add(queue[0][0])
        return queue[0]


def _link_results(messages: list[Message], id_form: str) -> list[Message]:
    """Give calls the ids that the template needs. Results get their tool's name, and the order of the calls."""
    calls = _OpenCalls()
    linked: list[tuple[int, int, Message]] = []
    count = turn = 0
    for message in messages:
        if message.role == "tool":
            order = count
            if found := calls.answer(message):
                order, call = found
                message = replace(message, tool_call_id=call.id, name=call.name)
            elif id_form and message.tool_call_id:
                message = replace(message, tool_call_id=id_form.format(name=message.name, index=count))
        else:
            turn, order = turn + 1, -1
            calls.add_turn(message.tool_calls, count)
            taken = set()
            for call in message.tool_calls:
                if id_form:
                    call.id = id_form.format(name=call.name, index=count)
                elif not call.id or call.id in taken:
                    call.id = f"{call.id or 'call'}_{count}"
                taken.add(call.id)
                count += 1
        linked.append((turn, order, message))
    return [message for *_, message in sorted(linked, key=lambda entry: entry[:2])]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Split a turn with several calls into turns of one, each followed by its own result."""
    split: list[Message] = []
    waiting: collections.deque[ToolCall] = collections.deque()
    waiting_ids: set[str] = set()
    for message in messages:
        is_result = message.role == "tool"
        while waiting and (not is_result or message.tool_call_id in waiting_ids):
            waiting_ids.discard(waiting[0].id)
            split.append(Message("assistant", tool_calls=[waiting.popleft()]))
        if not is_result:
            waiting.extend(message.tool_calls[1:])
            waiting_ids = {call.id for call in waiting}
            message = replace(message, tool_calls=message.tool_calls[:1])
        split.append(message)
    return split


def explain_tools(tools: list[Tool], syntax: CallSyntax) -> str:
    """Instructions for a template that does not show tools."""
    example = syntax.write([("TOOL_NAME", {"PARAMETER": "VALUE"})])
    return f"{announce_tools(tools)}\n\nTo call one, reply in exactly this form:\n{example}"


def explain_documents(documents: list[dict[str, Any]]) -> str:
    """Instructions for a template that does not show documents."""
    return "\n".join(["Use these documents where they help:", *map(to_json, documents)])


def adapt_tools(tools: list[Tool], can: Abilities) -> list[Tool]:
    """The tools, with schemas that the template can show."""
    adapted = []
    for tool in tools:
        parameters = tool.parameters
        if parameters and _is_hidden_in_part(parameters, can):
            with contextlib.suppress(InvalidRequestError, RecursionError):  # then it is shown as it came
                parameters = _flattened(parameters, _INLINING_BUDGET / len(tools) + len(to_json(parameters)))
        if parameters and not can.typed_defaults and isinstance(parameters.get("properties"), dict):
            properties = {name: _with_text_default(node) for name, node in parameters["properties"].items()}
            parameters = parameters | {"properties": properties}
        adapted.append(replace(tool, parameters=parameters))
    return adapted


def _is_hidden_in_part(parameters: dict[str, Any], can: Abilities) -> bool:
    if not can.root_references and parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        return True
    return not can.references and '"$ref"' in to_json(parameters)


def _flattened(parameters: dict[str, Any], budget: float) -> dict[str, Any]:
    """A tool's parameters as one object without references, for templates that read only `properties`."""
    schema = schemas.Schema(parameters, lenient=True, budget=budget)
    objects = schema.objects()
    nodes: dict[str, dict[int, Any]] = {}
    for variant in objects:
        for name, node in variant.get("properties", {}).items():
            nodes.setdefault(name, {})[id(node)] = node
    properties = {}
    for name, alternatives in nodes.items():
        texts = {to_json(node): node for node in alternatives.values()}
        shown = [
            schema.inlined(node) if '"$ref"' in text or '"allOf"' in text else node for text, node in texts.items()
        ]
        properties[name] = shown[0] if len(shown) == 1 else {"oneOf": shown}
    return {"type": "object", "properties": properties, "required": sorted(schemas.common_required(objects))}


def _with_text_default(node: Any) -> Any:
    """gpt-oss's template adds the default of an enum or a union to a string as it is."""
    if (
        isinstance(node, dict)
        and (node.get("enum") or node.get("oneOf"))
        and not isinstance(node.get("default", ""), str)
    ):
        return node | {"default": to_json(node["default"])}
    return node
