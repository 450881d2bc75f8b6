"""How model families write tool calls and reasoning. The parser, the grammars and the prompts all read this data."""

import functools
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenloom.core.errors import ConfigError
from tokenloom.text.schemas import type_name

_WORD = re.compile(r"<[^<>]*>|\[[A-Z_/]+\]|\S[^\s<]*")
_CONTROL_TAG = re.compile(r"</?[|｜][^<>]*>|<[^<>]*\|>|\[[A-Z_/]+\]")


@functools.cache
def words(markup: str) -> tuple[str, ...]:
    """The tags and other runs of characters in some markup. A reader allows any whitespace between them."""
    return tuple(_WORD.findall(markup))


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class TaggedArguments(msgspec.Struct, frozen=True):
    """Arguments as `key_open KEY [label_open LABEL] key_close VALUE value_close`, with strings unquoted."""

    key_open: str
    key_close: str
    value_close: str
    tag_name: str  # what the names of all these tags start with
    label_open: str = ""  # the label tells a string from JSON
    string_label: str = ""
    json_label: str = ""  # without one, the label of JSON is the name of its type

    def write(self, key: str, value: Any) -> str:
        label, text = self.string_label, value
        if not isinstance(value, str):
            label, text = self.label_open and (self.json_label or type_name(value)), to_json(value)
        return self.key_open + key + self.label_open + label + self.key_close + text + self.value_close


class Notation(msgspec.Struct, frozen=True):
    """How arguments that are not tagged differ from JSON."""

    brackets: str = "{}"
    assign: str = ":"
    quote: str = ""  # stands around a string, in which nothing is escaped; keys then have no quotes

    def write(self, arguments: dict[str, Any]) -> str:
        if self == PYTHON:
            return f"({', '.join(f'{key}={self.literal(value)}' for key, value in arguments.items())})"
        return self.literal(arguments)

    def literal(self, value: Any) -> str:
        if self.quote and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.literal(item)}" for key, item in value.items()) + "}"
        if self.quote and isinstance(value, list):
            return "[" + ",".join(map(self.literal, value)) + "]"
        return repr(value) if self == PYTHON and (value is None or isinstance(value, bool)) else to_json(value)


JSON = Notation()
PYTHON = Notation("()", "=")


class CallSyntax(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """`section_open CALL separator CALL ... section_close`, where each CALL is `call_open BODY call_close`.

    With a `name_close`, BODY is `name_prefix NAME [id_open ID] name_close ARGUMENTS`. Without, it is one JSON object.
    """

    sign: str = ""  # text that gives this syntax away in a chat template; " … " joins several
    trigger_words: int = 1  # how many of the opening's words it takes to know that calls start
    section_open: str = ""
    section_close: str = ""
    separator: str = ""
    call_open: str = ""
    call_close: str = ""
    name_prefix: str = ""
    id_open: str = ""
    name_close: str | None = None
    arguments_key: str = "arguments"
    tagged: TaggedArguments | None = None
    notation: Notation = JSON
    history_id: str = ""  # the form of id that the template needs for earlier calls
    end_token: str = ""  # ends a turn that has calls, in place of the usual one

    @functools.cached_property
    def trigger(self) -> str:
        """The tag that ends the text and starts the calls. Without one, calls can only start a reply."""
        first = "".join(words(self.section_open + self.call_open)[: self.trigger_words])
        return first if len(first) > 1 else ""

    @functools.cached_property
    def call_closers(self) -> list[str]:
        return [tag for tag in re.split("\n|```", self.call_close) if tag]

    @functools.cached_property
    def closers(self) -> list[str]:
        """The tags at which a call's arguments are over."""
        return [*self.call_closers, *filter(None, [self.section_close.strip(), self.end_token])]

    @property
    def markup(self) -> list[str]:
        tags = (self.tagged.key_open, self.tagged.key_close, self.tagged.value_close) if self.tagged else ()
        outer = (self.section_open, self.section_close, self.call_open, self.call_close)
        inner = (self.id_open, self.name_close or "", self.notation.quote, *tags)
        return [word for text in (*outer, *inner) for word in words(text)]

    def write(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        """Calls as the model would write them, from names and arguments."""
        bodies = (self.call_open + self._body(name, arguments) + self.call_close for name, arguments in calls)
        return self.section_open + self.separator.join(bodies) + self.section_close

    def _body(self, name: str, arguments: dict[str, Any]) -> str:
        if self.name_close is None:
            return to_json({"name": name, self.arguments_key: arguments})
        head = self.name_prefix + name + self.name_close
        if self.tagged is None:
            return head + self.notation.write(arguments)
        return head + "".join(self.tagged.write(key, value) for key, value in arguments.items())


class ReasoningSyntax(msgspec.Struct, frozen=True):
    open: str
    close: str
    answer_open: str = ""  # in formats that frame the answer too
    answer_close: str = ""
    reply_close: str = ""


_HERMES = CallSyntax(sign="<tool_call>", call_open="<tool_call>\n", call_close="\n</tool_call>", separator="\n")
_QWEN_XML = CallSyntax(
    sign="<parameter=",
    call_open="<tool_call>\n<function=",
    name_close=">\n",
    tagged=TaggedArguments("<parameter=", ">\n", "\n</parameter>\n", "parameter"),
    call_close="</function>\n</tool_call>",
    separator="\n",
)
_GLM = CallSyntax(
    sign="<arg_key>",
    call_open="<tool_call>",
    name_close="\n",
    tagged=TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", "arg_"),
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
    call_open="<|tool_call_begin|>",
    name_prefix="functions.",
    id_open=":",
    name_close="<|tool_call_argument_begin|>",
    call_close="<|tool_call_end|>",
    section_close="<|tool_calls_section_end|>",
    history_id="functions.{name}:{index}",
)
_MINIMAX = CallSyntax(
    sign="<minimax:tool_call>",
    section_open="<minimax:tool_call>\n",
    call_open='<invoke name="',
    name_close='">\n',
    tagged=TaggedArguments('<parameter name="', '">', "</parameter>\n", "parameter"),
    call_close="</invoke>\n",
    section_close="</minimax:tool_call>",
)
_DSML = CallSyntax(
    sign="｜DSML｜",
    section_open="<｜DSML｜tool_calls>\n",
    call_open='<｜DSML｜invoke name="',
    name_close='">\n',
    tagged=TaggedArguments(
        '<｜DSML｜parameter name="', '">', "</｜DSML｜parameter>\n", "｜DSML｜", '" string="', "true", "false"
    ),
    call_close="</｜DSML｜invoke>\n",
    section_close="</｜DSML｜tool_calls>",
)
_DSML_V32 = replace(
    _DSML,
    sign="｜DSML｜ … function_calls>",
    section_open="<｜DSML｜function_calls>\n",
    section_close="</｜DSML｜function_calls>",
)
_GEMMA = CallSyntax(
    sign="<|tool_call>",
    call_open="<|tool_call>call:",
    name_close="",
    notation=Notation(quote='<|"|>'),
    call_close="<tool_call|>",
    end_token="<|tool_response>",
)
_PYTHONIC = CallSyntax(
    sign="func_name1(", section_open="[", name_close="", notation=PYTHON, separator=", ", section_close="]"
)
_KIMI_K3 = CallSyntax(
    sign="<|open|> … <|sep|> … argument",
    trigger_words=2,
    section_open="<|open|>tools<|sep|>",
    call_open='<|open|>call tool="',
    id_open='" index="',
    name_close='"<|sep|>',
    tagged=TaggedArguments(
        '<|open|>argument key="', '"<|sep|>', "<|close|>argument<|sep|>", "argument", '" type="', "string"
    ),
    call_close="<|close|>call<|sep|>",
    section_close="<|close|>tools<|sep|>",
)
_KIMI_K3_FRAMES = ReasoningSyntax(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    "<|open|>response<|sep|>",
    "<|close|>response<|sep|>",
    "<|close|>message<|sep|>",
)

# Muse-Glimmer writes messages as Harmony does. The recipient is `self`, `user` or a tool, whose message holds tags.
_MUSE = ReasoningSyntax(" to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>")
_ATEM = CallSyntax(
    sign="<atem:invoke",
    section_open="<atem:function_calls>\n",
    call_open='<atem:invoke name="',
    name_close='">\n',
    tagged=TaggedArguments('<atem:parameter name="', '">', "</atem:parameter>\n", "atem:"),
    call_close="</atem:invoke>\n",
    section_close="</atem:function_calls>",
)

# Harmony is a series of messages whose headers vary, so the parser has a routine for it. This is its usual form.
HARMONY = ReasoningSyntax("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
HARMONY_CALLS = CallSyntax(
    sign="<|channel|>final",
    call_open="<|channel|>commentary to=functions.",
    name_close=" <|constrain|>json<|message|>",
    end_token="<|call|>",
)

# A format is all the syntaxes that its models are known to write. Detection goes in this order.
TOOL_FORMATS: dict[str, tuple[CallSyntax, ...]] = {
    "openai": (HARMONY_CALLS,),
    "kimi_k2": (_KIMI,),
    "muse_glimmer": (_ATEM,),
    "kimi_k3": (_KIMI_K3,),
    "deepseek_v32": (_DSML_V32, replace(_DSML, sign="")),
    "deepseek_v4": (_DSML, _DSML_V32),
    "deepseek_v3": (_DEEPSEEK_FENCED, _DEEPSEEK),
    "minimax_m2": (_MINIMAX,),
    "gemma4": (_GEMMA,),
    "glm45": (_GLM, replace(_HERMES, sign="")),
    "qwen3_coder": (_QWEN_XML, replace(_QWEN_XML, call_open="<function="), replace(_HERMES, sign="")),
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
    "olmo3": (
        replace(
            _PYTHONIC,
            sign="<function_calls>",
            section_open="<function_calls>",
            separator="\n",
            section_close="</function_calls>",
        ),
    ),
    "nemotron_json": (
        replace(_JSON_LIST, sign="<TOOLCALL>", section_open="<TOOLCALL>[", section_close="]</TOOLCALL>"),
    ),
    "pythonic": (
        _PYTHONIC,
        replace(_LLAMA, sign="<|header_start|>ipython"),
        replace(_LLAMA, sign="", section_open="<|python_start|>", section_close="<|python_end|>"),
        replace(_PYTHONIC, sign="", section_open="<|python_start|>[", section_close="]<|python_end|>"),
    ),
    "llama3_json": (_LLAMA, replace(_LLAMA, sign="", section_open="<|python_tag|>")),
}
_TOOL_ALIASES = {
    "harmony": "openai",
    "qwen3_xml": "qwen3_coder",
    "glm47": "glm45",
    "llama4_pythonic": "pythonic",
    "poolside_v1": "glm45",
    "granite4": "hermes",
    "llama4_json": "llama3_json",
    "deepseek_v31": "deepseek_v3",
}

_THINK = ReasoningSyntax("<think>", "</think>")
REASONING_FORMATS: dict[str, ReasoningSyntax | None] = {
    "openai_gptoss": HARMONY,
    "mistral": ReasoningSyntax("[THINK]", "[/THINK]"),
    "muse_glimmer": _MUSE,
    "kimi_k3": _KIMI_K3_FRAMES,
    "gemma4": ReasoningSyntax("<|channel>thought", "<channel|>"),
    **dict.fromkeys(["think", "qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "kimi_k2"], _THINK),
    **dict.fromkeys(["minimax_m2", "nemotron_v3", "olmo3", "poolside_v1"], _THINK),
    "granite": ReasoningSyntax("Here is my thought process:", "Here is my response:"),
    "none": None,
}


class Formats(msgspec.Struct, frozen=True, dict=True):
    """One model's formats. The first of `calls` is the one that its template writes."""

    calls: tuple[CallSyntax, ...]
    reasoning: ReasoningSyntax | None

    @property
    def is_harmony(self) -> bool:
        return self.reasoning == HARMONY

    @property
    def has_headers(self) -> bool:
        """Whether a reply is a series of messages, each with a header that says what it is."""
        return self.reasoning in (HARMONY, _MUSE)

    @property
    def has_frames(self) -> bool:
        """Whether tags stand around the answer too, so that they are part of the conversation's structure."""
        return self.reasoning is not None and bool(self.reasoning.answer_open)

    @property
    def frames(self) -> list[str]:
        """The markup around the answer."""
        tags = self.reasoning
        return [text for text in (tags.answer_open, tags.answer_close, tags.reply_close) if text] if tags else []

    @property
    def reasoning_markup(self) -> set[str]:
        return set(words("".join(msgspec.structs.astuple(self.reasoning)))) if self.reasoning else set()

    @functools.cached_property
    def markup(self) -> set[str]:
        return self.reasoning_markup | {word for syntax in self.calls for word in syntax.markup}

    @functools.cached_property
    def control_tags(self) -> list[str]:
        """The tags of calls that no prose holds, such as `<|tool_call_end|>`. A stray one is dropped from an answer."""
        tags = {word for syntax in self.calls for word in syntax.markup if _CONTROL_TAG.fullmatch(word)}
        return self.frames or sorted(tags)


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
        return bool(syntax.sign) and all(part in template for part in syntax.sign.split(" … "))

    detected = next((name for name, calls in TOOL_FORMATS.items() if any(map(in_template, calls))), "hermes")
    name = tool_parser or detected
    calls = tuple(sorted(TOOL_FORMATS[_TOOL_ALIASES.get(name, name)], key=lambda syntax: not in_template(syntax)))
    for syntax, frames in [(HARMONY_CALLS, HARMONY), (_ATEM, _MUSE), (_KIMI_K3, _KIMI_K3_FRAMES)]:
        if calls[0] == syntax or REASONING_FORMATS.get(reasoning_parser or "") == frames:  # neither works alone
            return Formats((syntax,), frames)
    if reasoning_parser is not None:
        return Formats(calls, REASONING_FORMATS[reasoning_parser])
    candidates = (syntax for syntax in REASONING_FORMATS.values() if syntax and not syntax.answer_open)
    return Formats(calls, next((s for s in candidates if s.close in template or s.close in added_tokens), None))
