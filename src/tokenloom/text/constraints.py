"""Writes the llguidance grammar for structured output, and for required, named and strict tool calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import Constraint, Vocabulary
from tokenloom.core.sampling_params import StructuredOutputsParams
from tokenloom.engine.grammar import Grammars
from tokenloom.text import schemas
from tokenloom.text.conversation import Tool
from tokenloom.text.formats import CallSyntax, TaggedArguments, to_json
from tokenloom.text.parser import ReplySyntax
from tokenloom.text.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 2**20

# At most one space after a separator: a model that may write any whitespace may never stop.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}
_ANY_TEXT = "/(?s:.*)/"


class GrammarCompiler:
    """Makes constraints for one model, and refuses those that the engine's matcher would."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: list[int], vocab_size: int) -> None:
        self.vocabulary = Vocabulary(tokenizer.to_json(), eos_token_ids)
        self._grammars = Grammars(self.vocabulary, vocab_size)
        is_control = self._grammars.tokenizer.is_special_token
        self._control_tokens = {text: id_ for text, id_ in tokenizer.added_ids.items() if is_control(id_)}
        self._words = -(-vocab_size // 32)

    def compile(
        self, answer: StructuredOutputsParams | None, syntax: ReplySyntax | None, require_call: bool = False
    ) -> Constraint:
        constraint = _GrammarWriter(self._control_tokens).write(answer, syntax, require_call)
        self._grammars.matcher(Constraint(constraint.grammar)).fill_mask(np.empty(self._words, np.int32))
        return constraint


class _GrammarWriter:
    """Writes one request's grammar, in llguidance's form of Lark."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        """`control_tokens` are those that llguidance matches only by id, never as text."""
        self._control_tokens = control_tokens
        self._rules: list[str] = []

    def write(
        self, answer: StructuredOutputsParams | None, syntax: ReplySyntax | None, require_call: bool
    ) -> Constraint:
        start, after = "@answer", []
        if syntax is not None:
            start = self._after_reasoning(syntax, answer is not None, require_call)
            tags = syntax.formats.reasoning
            if tags is not None and syntax.reasoning != "over":
                gap = "" if syntax.formats.is_harmony else r"/\n{1,2}/?"
                if syntax.reasoning == "possible":
                    lead = gap and r'"\n"?'
                    start = f"({lead} {self._literal(tags.open)} {self._text_until(tags.close)} {gap})? ({start})"
                elif tags.close in self._control_tokens:
                    start, after = f"{gap} ({start})", [self._control_tokens[tags.close]]
                else:
                    start = f"{self._text_until(tags.close)} {gap} ({start})"
        grammars = [{"lark_grammar": "\n".join([f"start: {start}", *self._rules])}]
        if answer is not None:
            grammars.append({"name": "answer", **_answer_grammar(answer)})
        grammar = json.dumps({"grammars": grammars})
        if len(grammar) > MAX_GRAMMAR_BYTES:
            raise InvalidRequestError(f"The schema or grammar is too large: the limit is {MAX_GRAMMAR_BYTES} bytes.")
        return Constraint(grammar, after)

    def _after_reasoning(self, syntax: ReplySyntax, has_answer: bool, require_call: bool) -> str:
        usual = syntax.formats.calls[0]
        choices = []
        if syntax.tools:
            choices.append(self._calls(usual, syntax, require_call))
        if require_call:
            return choices[0]
        tags = syntax.formats.reasoning
        answer_open = self._literal(tags.answer_open) if tags and syntax.reasoning != "over" else ""
        if has_answer:
            return " | ".join([*choices, f"{answer_open} @answer"])
        if syntax.formats.is_harmony:
            return f"{choices[0]} | {answer_open} {_ANY_TEXT}"
        if not usual.trigger:  # calls can only start the reply, so text must not start as they do
            variants = [self._calls(variant, syntax, require_call) for variant in syntax.formats.calls]
            starts = " | ".join(json.dumps(variant.trigger or "{") for variant in syntax.formats.calls)
            text = self._rule(rf"{_ANY_TEXT} & ~(/\s*/ ({starts}) {_ANY_TEXT})", terminal=True)
            return " | ".join([*variants, text])
        # Text is free until a trigger comes; from there on, only valid calls can follow.
        choices = [_ANY_TEXT]
        for variant in syntax.formats.calls:
            calls = self._calls(variant, syntax, require_call, after_trigger=True)
            choices.append(f"{self._text_until(variant.trigger, may_be_spelled=True)} {calls}")
        return " | ".join(choices)

    def _calls(self, calls: CallSyntax, syntax: ReplySyntax, require_call: bool, after_trigger: bool = False) -> str:
        bodies = (self._body(calls, tool, enforce=require_call or bool(tool.strict)) for tool in syntax.tools)
        body = self._rule(" | ".join(bodies))
        opening = (calls.section_open + calls.call_open).removeprefix(calls.trigger if after_trigger else "")
        call_close = self._literal(calls.call_close)
        more = f"({self._literal(calls.separator + calls.call_open)} {body} {call_close})*"
        if not syntax.parallel_calls or syntax.formats.is_harmony:
            more = ""
        return f"{self._literal(opening)} {body} {call_close} {more} {self._literal(calls.section_close)}"

    def _body(self, calls: CallSyntax, tool: Tool, enforce: bool) -> str:
        schema = _arguments_schema(tool) if enforce else {"type": "object"}
        if calls.name_close is None:
            head = f'{{"name": {to_json(tool.name)}, "{calls.arguments_key}": '
            return f'{json.dumps(head)} {self._json(schema, tool)} "}}"'
        call_id = calls.id_open and f"({self._literal(calls.id_open)} /[0-9A-Za-z]{{1,9}}/)?"
        head = f"{json.dumps(tool.name)} {call_id} {self._literal(calls.name_close)}"
        return f"{head} {self._tagged(calls.tagged, schema, tool) if calls.tagged else self._json(schema, tool)}"

    def _tagged(self, tags: TaggedArguments, schema: dict[str, Any], tool: Tool) -> str:
        closer = tags.value_close.rstrip()
        any_value = f"{self._text_until(closer)} {self._literal(tags.value_close.removeprefix(closer))}"
        if not schemas.properties(schema) and schema.get("additionalProperties") is not False:
            return rf"({self._literal(tags.key_open)} /[^<>\n]+/ {self._literal(tags.key_close)} {any_value})*"
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        required = schema.get("required")
        arguments = []
        for key, part in schemas.properties(schema).items():
            types = schemas.allowed_types(part, schema)
            listed = [value for branch in schemas.branches(part, schema) for value in schemas.listed_values(branch)]
            if types and "string" not in types:
                value = f"{self._json(definitions | part, tool)} {self._literal(tags.value_close)}"
            elif listed:
                texts = [text if isinstance(text, str) else to_json(text) for text in listed]
                texts += ["null"] if "null" in types else []
                value = f"({' | '.join(map(to_json, texts))}) {self._literal(tags.value_close)}"
            else:
                value = any_value
            optional = "" if isinstance(required, list) and key in required else "?"
            arguments.append(f"({self._literal(tags.key_open + key + tags.key_close)} {value}){optional}")
        return " ".join(arguments)

    def _json(self, schema: dict[str, Any], tool: Tool) -> str:
        # Only a strict tool is refused for a keyword that cannot be enforced.
        return self._rule("%json " + json.dumps(_for_llguidance(schema, lenient=not tool.strict)))

    def _text_until(self, closer: str, may_be_spelled: bool = False) -> str:
        """Any text, then this markup. `may_be_spelled`: plain tokens that spell a control token count as well."""
        spelled = f"{_ANY_TEXT} {json.dumps(closer)}"
        first, *rest = self._split(closer)
        if not rest:
            return self._rule(spelled, "[lazy]")
        text = self._rule(f"{_ANY_TEXT} {json.dumps(first)}", terminal=True) if first else _ANY_TEXT
        by_id = f"{text} {self._literal(''.join(rest))}"
        return f"({by_id} | {self._rule(spelled, '[lazy]')})" if may_be_spelled else by_id

    def _literal(self, markup: str) -> str:
        """Markup as grammar symbols. Line breaks are optional, since versions of one family differ in them."""
        symbols = []
        for index, piece in enumerate(self._split(markup)):
            if index % 2:
                symbols.append(f"<[{self._control_tokens[piece]}]>")
            else:
                symbols += [_text_symbol(text) for text in re.split("(\n)", piece) if text]
        return " ".join(symbols)

    def _split(self, markup: str) -> list[str]:
        """Text and control tokens in turn, starting and ending with text."""
        present = [re.escape(token) for token in self._control_tokens if token in markup]
        return re.split(f"({'|'.join(present)})", markup) if present else [markup]

    def _rule(self, body: str, attributes: str = "", terminal: bool = False) -> str:
        name = f"{'T' if terminal else 'r'}{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def _text_symbol(text: str) -> str:
    return json.dumps(text) + ("?" if text == "\n" else "")


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = {**(tool.parameters or {}), "type": "object"}
    takes_nothing = not schemas.properties(schema) and schema.keys() <= {"type", "properties", "required", "title"}
    return schema | {"additionalProperties": False} if takes_nothing else schema


def _for_llguidance(schema: dict[str, Any], lenient: bool = False) -> dict[str, Any]:
    copy: dict[str, Any] = json.loads(json.dumps(schema))
    schemas.close_objects(copy)
    schemas.limit_decimals(copy)
    return copy | {"x-guidance": _JSON_OPTIONS | {"lenient": lenient}}


def _answer_grammar(params: StructuredOutputsParams) -> dict[str, Any]:
    try:
        if params.json_object:
            return {"json_schema": _for_llguidance({"type": "object"})}
        if params.json is not None:
            schema = json.loads(params.json) if isinstance(params.json, str) else params.json
            if not isinstance(schema, dict):
                raise ValueError("a JSON schema must be an object")
            return {"json_schema": _for_llguidance(schema)}
        if params.regex is not None:
            return {"lark_grammar": f"start: /{llguidance.regex_to_lark(params.regex, 'd')}/"}
        if params.choice is not None:
            if not params.choice:
                raise ValueError("choice is empty")
            return {"lark_grammar": "start: " + " | ".join(map(to_json, params.choice))}
        return {"lark_grammar": any_to_lark(params.grammar or "")}
    except Exception as error:  # the GBNF reader raises bare Exceptions
        raise InvalidRequestError(f"The schema or grammar cannot be read: {error}.") from None
