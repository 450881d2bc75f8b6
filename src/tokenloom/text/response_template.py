"""Reads the `response_template` with which a checkpoint declares how it writes reasoning and calls.

transformers matches replies with its regexes. Here it is restated as a format, so that such a model also gets streamed
and mended arguments, and grammars. That takes patterns which are fixed text around a name, a key or a value.
"""

import logging
import re
from typing import Any

from msgspec.structs import replace

from tokenloom.text.formats import PYTHON, CallSyntax, Formats, Notation, ReasoningSyntax, TaggedArguments, words

logger = logging.getLogger(__name__)

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_GROUP = re.compile(r"\(\?P<(\w+)>(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*\)")
_SPACE = re.compile(r"\\s[*+]|\\n[*?]?")
_FIXED_TEXT = re.compile(r"(?:\\[^\w]|[^\\.*+?()\[\]{}|^$])*")


def with_response_template(formats: Formats, template: Any) -> Formats:
    """The formats that a `response_template` declares. Built-in ones that agree with it stay: they know more slips."""
    if formats.has_frames:
        return formats
    try:
        fields = template["fields"]
        calls, reasoning = formats.calls, formats.reasoning
        if field := next(filter(None, map(fields.get, _REASONING_FIELDS)), None):
            [opening], [closing] = _anchor(field, "open"), _anchor(field, "close")
            reasoning = ReasoningSyntax(opening.strip(), closing.strip())
        if "tool_calls" in fields:
            declared = _call_syntax(fields["tool_calls"])
            calls = calls if any(_outline(known) == _outline(declared) for known in calls) else (declared,)
    except (KeyError, TypeError, ValueError, AttributeError):
        logger.warning("The checkpoint's response_template cannot be followed. Its chat template decides instead.")
        return formats
    return Formats(calls, reasoning)


def _outline(syntax: CallSyntax) -> tuple[Any, ...]:
    opening = words(syntax.call_open or syntax.section_open)
    return opening[-1:], syntax.name_close is None, syntax.notation, syntax.tagged and words(syntax.tagged.key_open)


def _call_syntax(field: dict[str, Any]) -> CallSyntax:
    (opening, *after_name), [closing] = _anchor(field, "open", "name"), _anchor(field, "close")
    kind, options = field.get("content"), field.get("content_args", {})
    opening = opening.lstrip()
    if not opening:
        raise ValueError("calls have no opening tag")
    if kind == "python-call-list":
        return CallSyntax(
            section_open=opening + "[", name_close="", notation=PYTHON, separator=", ", section_close="]" + closing
        )
    syntax = CallSyntax(call_open=opening, call_close=closing, name_close=after_name[0] if after_name else None)
    if kind == "xml-inline" and after_name:
        key_open, key_close, value_close = _fixed_parts(options["tag_pattern"], "key", "value")
        tag_name = re.sub(r"^</?|>$", "", value_close.strip())
        return replace(syntax, tagged=TaggedArguments(key_open.lstrip(), key_close, value_close, tag_name))
    if kind != "json":
        raise ValueError(f"calls of kind {kind}")
    if field.get("transform_each"):
        return CallSyntax(section_open=opening + "[", separator=", ", section_close="]" + closing)
    [[quote, _]] = options.get("string_delims") or [["", ""]]
    return replace(syntax, notation=Notation(quote=quote))


def _anchor(field: dict[str, Any], side: str, *groups: str) -> list[str]:
    """The fixed text that opens or closes a field, split where these groups stand in it."""
    if side + "_pattern" in field:
        return _fixed_parts(field[side + "_pattern"], *groups)
    return [field[side] if isinstance(field[side], str) else field[side][0]]


def _fixed_parts(pattern: str, *groups: str) -> list[str]:
    parts = _GROUP.split(pattern)
    texts = [_SPACE.sub("\n", part) for part in parts[::2]]
    if parts[1::2] not in ([], list(groups)) or not all(map(_FIXED_TEXT.fullmatch, texts)):
        raise ValueError(f"{pattern} is more than fixed text")
    return [re.sub(r"\\(.)", r"\1", text) for text in texts]
