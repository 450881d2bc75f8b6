"""How model families write tool calls and reasoning. The parser, the grammars and the prompts all read this data."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenloom.core.errors import ConfigError

_WORD = re.compile(r"<[^<>]*>|\[[A-Z_/]+\]|\S[^\s<]*")


def words(markup: str) -> list[str]:
    """The tags and other runs of characters in some markup. A reader allows any whitespace between them."""
    return _WORD.findall(markup)


class TaggedArguments(msgspec.Struct, frozen=True):
    """Arguments as `key_open KEY key_close VALUE value_close`, with strings unquoted."""

    key_open: str
    key_close: str
    value_close: str


class CallSyntax(msgspec.Struct, frozen=True, kw_only=True):
    """`section_open CALL separator CALL ... section_close`, where each CALL is `call_open BODY call_close`.

    With a `name_close`, BODY is `NAME [id_open ID] name_close ARGUMENTS`. Without, it is one JSON object.
    """

    sign: str = ""  # text that gives this syntax away in a chat template
    section_open: str = ""
    section_close: str = ""
    separator: str = ""
    call_open: str = ""
    call_close: str = ""
    id_open: str = ""
    name_close: str | None = None
    arguments_key: str = "arguments"
    tagged: TaggedArguments | None = None
    history_id: str = ""  # the form of id that the template needs for earlier calls

    @property
    def trigger(self) -> str:
        """The tag that ends the text and starts the calls. Without one, calls can only start a reply."""
        return next(iter(words(self.section_open + self.call_open)), "")

    @property
    def markup(self) -> list[str]:
        tags = msgspec.structs.astuple(self.tagged) if self.tagged else ()
        outer = (self.section_open, self.section_close, self.call_open, self.call_close)
        return [word for text in (*outer, self.id_open, self.name_close or "", *tags) for word in words(text)]

    def write(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        """Calls as the model would write them, from names and arguments."""
        bodies = (self.call_open + self._body(name, arguments) + self.call_close for name, arguments in calls)
        return self.section_open + self.separator.join(bodies) + self.section_close

    def _body(self, name: str, arguments: dict[str, Any]) -> str:
        if self.name_close is None:
            return to_json({"name": name, self.arguments_key: arguments})
        if (tags := self.tagged) is None:
            return name + self.name_close + to_json(arguments)
        values = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
        pairs = (tags.key_open + key + tags.key_close + value + tags.value_close for key, value in values.items())
        return name + self.name_close + "".join(pairs)


class ReasoningSyntax(msgspec.Struct, frozen=True):
    open: str
    close: str
    answer_open: str = ""


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


_HERMES = CallSyntax(sign="<tool_call>", call_open="<tool_call>\n", call_close="\n</tool_call>", separator="\n")
_QWEN_XML = CallSyntax(
    sign="<parameter=",
    call_open="<tool_call>\n<function=",
    name_close=">\n",
    tagged=TaggedArguments("<parameter=", ">\n", "\n</parameter>\n"),
    call_close="</function>\n</tool_call>",
    separator="\n",
)
_GLM = CallSyntax(
    sign="<arg_key>",
    call_open="<tool_call>",
    name_close="\n",
    tagged=TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    call_close="</tool_call>",
    separator="\n",
)
_LLAMA = CallSyntax(sign="<|start_header_id|>ipython", arguments_key="parameters", separator="; ")
_JSON_LIST = CallSyntax(separator=", ", section_close="]")
_MISTRAL = CallSyntax(
    sign="[ARGS]", call_open="[TOOL_CALLS]", id_open="[CALL_ID]", name_close="[ARGS]", history_id="{index:09d}"
)
_DEEPSEEK = CallSyntax(
    sign="<｜tool▁sep｜>",
    section_open="<｜tool▁calls▁begin｜>",
    call_open="<｜tool▁call▁begin｜>",
    name_close="<｜tool▁sep｜>",
    call_close="<｜tool▁call▁end｜>",
    section_close="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_FENCED = replace(
    _DEEPSEEK,
    sign="['type'] + '<｜tool▁sep｜>",
    call_open="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    name_close="\n```json\n",
    call_close="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
_KIMI = CallSyntax(
    sign="<|tool_calls_section_begin|>",
    section_open="<|tool_calls_section_begin|>",
    call_open="<|tool_call_begin|>functions.",
    id_open=":",
    name_close="<|tool_call_argument_begin|>",
    call_close="<|tool_call_end|>",
    section_close="<|tool_calls_section_end|>",
    history_id="functions.{name}:{index}",
)

# Harmony is a series of messages whose headers vary, so the parser has a routine for it. This is its usual form.
HARMONY = ReasoningSyntax("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
HARMONY_CALLS = CallSyntax(
    sign="<|channel|>final", call_open="<|channel|>commentary to=functions.", name_close=" <|constrain|>json<|message|>"
)

# A format is all the syntaxes that its models are known to write. Detection goes in this order.
TOOL_FORMATS: dict[str, tuple[CallSyntax, ...]] = {
    "openai": (HARMONY_CALLS,),
    "kimi_k2": (_KIMI,),
    "deepseek_v3": (_DEEPSEEK_FENCED, _DEEPSEEK),
    "glm45": (_GLM,),
    "qwen3_coder": (_QWEN_XML, replace(_QWEN_XML, call_open="<function=")),
    "mistral": (
        _MISTRAL,
        replace(_JSON_LIST, sign="[TOOL_CALLS]", section_open="[TOOL_CALLS][", history_id=_MISTRAL.history_id),
    ),
    "granite": (
        replace(_JSON_LIST, sign="<|tool_call|>", section_open="<|tool_call|>["),
        replace(_JSON_LIST, section_open="<tool_call>["),
        replace(_HERMES, sign=""),
    ),
    "hermes": (_HERMES,),
    "llama3_json": (_LLAMA, replace(_LLAMA, sign="", section_open="<|python_tag|>")),
}
_TOOL_ALIASES = {
    "harmony": "openai",
    "qwen3_xml": "qwen3_coder",
    "glm47": "glm45",
    "granite4": "hermes",
    "llama4_json": "llama3_json",
    "deepseek_v31": "deepseek_v3",
}

_THINK = ReasoningSyntax("<think>", "</think>")
REASONING_FORMATS: dict[str, ReasoningSyntax | None] = {
    "openai_gptoss": HARMONY,
    "mistral": ReasoningSyntax("[THINK]", "[/THINK]"),
    **dict.fromkeys(["think", "qwen3", "deepseek_r1", "deepseek_v3", "glm45", "kimi_k2"], _THINK),
    "none": None,
}


class Formats(msgspec.Struct, frozen=True):
    """One model's formats. The first of `calls` is the one that its template writes."""

    calls: tuple[CallSyntax, ...]
    reasoning: ReasoningSyntax | None

    @property
    def is_harmony(self) -> bool:
        return self.reasoning == HARMONY

    @property
    def reasoning_markup(self) -> set[str]:
        return set(words("".join(msgspec.structs.astuple(self.reasoning)))) if self.reasoning else set()

    @property
    def markup(self) -> set[str]:
        return self.reasoning_markup | {word for syntax in self.calls for word in syntax.markup}


def check_format_names(tool_parser: str | None, reasoning_parser: str | None) -> None:
    for flag, name, known in [
        ("tool-call", tool_parser, [*TOOL_FORMATS, *_TOOL_ALIASES]),
        ("reasoning", reasoning_parser, list(REASONING_FORMATS)),
    ]:
        if name is not None and name not in known:
            raise ConfigError(f"{name} is not a {flag} parser. Choose from {', '.join(sorted(known))}.")


def detect_formats(
    template: str, added_tokens: Collection[str], tool_parser: str | None, reasoning_parser: str | None
) -> Formats:
    """A template that shows no syntax for calls is taught the Hermes one."""

    def in_template(syntax: CallSyntax) -> bool:
        return bool(syntax.sign) and syntax.sign in template

    detected = next((name for name, calls in TOOL_FORMATS.items() if any(map(in_template, calls))), "hermes")
    name = tool_parser or detected
    calls = tuple(sorted(TOOL_FORMATS[_TOOL_ALIASES.get(name, name)], key=lambda syntax: not in_template(syntax)))
    if calls[0] == HARMONY_CALLS or reasoning_parser == "openai_gptoss":
        return Formats((HARMONY_CALLS,), HARMONY)
    if reasoning_parser is not None:
        return Formats(calls, REASONING_FORMATS[reasoning_parser])
    candidates = (syntax for syntax in REASONING_FORMATS.values() if syntax and syntax != HARMONY)
    return Formats(calls, next((s for s in candidates if s.close in template or s.close in added_tokens), None))
