"""Writes the grammar of a whole reply: its reasoning, then an answer or calls."""

import json
from collections.abc import Mapping
from typing import Any

import llguidance
import msgspec
from llguidance.gbnf_to_lark import any_to_lark

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import Constraint
from tokenloom.core.sampling_params import StructuredOutputsParams
from tokenloom.text.argument_grammar import ArgumentGrammar
from tokenloom.text.constraints import GrammarRequest
from tokenloom.text.conversation import Tool
from tokenloom.text.formats import CallSyntax, ReasoningSyntax, to_json
from tokenloom.text.json_grammar import json_grammar
from tokenloom.text.json_input import read_json
from tokenloom.text.lark import ANY_TEXT, Lark
from tokenloom.text.parser import ReplySyntax
from tokenloom.text.schemas import Schema

_ANY_OBJECT = {"type": "object", "additionalProperties": True}
_AFTER_MENTION = r"""/[ `'".,;:)]/"""  # follows a tag that the model only names


def reply_grammar(request: GrammarRequest, control_tokens: Mapping[str, int], any_tokens: bool) -> Constraint:
    """`control_tokens` are those that llguidance matches only by id, never as text.

    `any_tokens`: fixed text may be spelled with any tokens, and not only as the tokeniser would.
    """
    syntax = request.syntax
    markup = "".join(syntax.formats.markup) if syntax else ""
    lark = Lark({text: token_id for text, token_id in control_tokens.items() if text in markup})
    start, after = _ReplyWriter(lark, request, syntax).write() if syntax else ("@answer", [])
    options = '%llguidance {"no_forcing": true}\n' if any_tokens else ""
    grammars = [{"lark_grammar": options + lark.text(start)}]
    if request.answer is not None:
        grammars.append({"name": "answer", **_answer_grammar(request.answer)})
    return Constraint(json.dumps({"grammars": grammars}), after)


class _ReplyWriter:
    def __init__(self, lark: Lark, request: GrammarRequest, syntax: ReplySyntax) -> None:
        self._lark = lark
        self._request = request
        self._syntax = syntax
        self._bodies: dict[CallSyntax, str] = {}
        self._argument_rules: dict[bytes, str] = {}

    def write(self) -> tuple[str, list[int]]:
        """The start rule, and the token ids before one of which the grammar does not apply."""
        lark, syntax = self._lark, self._syntax
        start, tags = lark.rule(self._after_reasoning()), syntax.formats.reasoning
        if tags is None or syntax.reasoning == "over":
            return start, []
        rest = start if syntax.formats.has_frames else rf"/\n{{1,2}}/? {start}"
        if syntax.reasoning == "possible":
            lead = "" if syntax.formats.has_frames else r'"\n"?'
            return f"{lead} {lark.literal(tags.open)} {self._reasoning(tags, rest)} | {start}", []
        if tags.close in lark.control_tokens and not syntax.tools:
            return rest, [lark.control_tokens[tags.close]]
        return self._reasoning(tags, rest), []

    def _reasoning(self, tags: ReasoningSyntax, rest: str) -> str:
        """Open reasoning and what follows it. Calls in it are valid too, since a reply may end with them."""
        lark, name = self._lark, self._lark.new_name()
        choices = [f"{lark.text_until(tags.close)} {rest}"]
        usual = self._syntax.formats.calls[0]
        if self._syntax.tools and usual.trigger and not self._syntax.formats.has_frames:
            calls = self._calls(usual, after_trigger=True)
            choices.append(f"{lark.text_until(usual.trigger)} ({calls} {name}? | {_AFTER_MENTION} {name})")
            closers = [lark.literal(tag) for tag in usual.closers if tag in lark.control_tokens]
            choices += [f"{ANY_TEXT} {closer} {name}" for closer in closers]
        lark.define(name, " | ".join(choices))
        return name

    def _after_reasoning(self) -> str:
        lark, syntax = self._lark, self._syntax
        usual, tags = syntax.formats.calls[0], syntax.formats.reasoning
        if tags is not None and tags.answer_open:
            return self._framed(tags)
        choices = [self._calls(usual)] if syntax.tools else []
        if self._request.require_call:
            if syntax.prefill and usual.trigger:
                return f"{lark.text_until(usual.trigger)} {self._calls(usual, after_trigger=True)}"
            return choices[0]
        if self._request.answer is not None:
            return " | ".join([*choices, "@answer"])
        if not usual.trigger:  # calls can only start the reply, so text must not start as they do
            variants = [self._calls(variant) for variant in syntax.formats.calls]
            starts = lark.one_of(start for variant in syntax.formats.calls for start in self._starts(variant))
            text = lark.rule(rf"{ANY_TEXT} & ~(/\s*/ {starts} {ANY_TEXT})", terminal=True)
            return " | ".join([*variants, text])
        # Text is free until a trigger comes; from there on, only valid calls can follow.
        choices = [ANY_TEXT]
        for variant in (variant for variant in syntax.calls if variant.tagged == usual.tagged):
            calls = self._calls(variant, after_trigger=True)
            choices.append(f"{lark.text_until(variant.trigger, may_be_spelled=True)} {calls}")
        return " | ".join(choices)

    def _framed(self, tags: ReasoningSyntax) -> str:
        """The rest of a reply in a format that has tags around its answer too."""
        lark, syntax, request = self._lark, self._syntax, self._request
        is_in_answer = syntax.reasoning == "over"
        opening = "" if is_in_answer else lark.literal(tags.answer_open)
        is_free = request.answer is None and not request.require_call
        ending = f"({lark.literal(tags.reply_close)})?" if tags.reply_close else ""
        if tags.answer_close:  # an answer always comes, if only an empty one, and then any calls
            has_text = is_free or bool(syntax.prefill and request.answer is None)
            before = f"{opening} {(lark.text_until if has_text else lark.literal)(tags.answer_close)}"
            free, answer = before, f"{opening} @answer {lark.literal(tags.answer_close)}"
        else:
            before = ""
            if is_in_answer and request.answer is None:
                before = lark.text_until(tags.close)
            elif is_free and syntax.formats.is_harmony:
                before = f"({lark.literal('<|channel|>commentary<|message|>')} {lark.text_until(tags.close)})?"
            free, answer = f"{opening} {ANY_TEXT}", f"{opening} @answer"
        choices = [f"{before} {self._addressed_calls(tags)}"] if syntax.tools else []
        if not request.require_call:
            choices.append(free if is_free else answer)
        return f"({' | '.join(choices)}) {ending}"

    def _addressed_calls(self, tags: ReasoningSyntax) -> str:
        lark, syntax = self._lark, self._syntax
        calls = self._calls(syntax.formats.calls[0])
        if syntax.formats.is_harmony or not syntax.formats.has_headers:
            return calls
        header = f"{lark.one_of(f' to={tool.name}' for tool in syntax.tools)} {lark.literal('<|message|>')}"
        message = lark.rule(f"{header} {calls}")
        return f"{message} ({lark.literal(tags.close)} {message})*" if syntax.parallel_calls else message

    def _starts(self, calls: CallSyntax) -> list[str]:
        if calls.trigger or calls.name_close is None:
            return [calls.trigger or "{"]
        return [calls.section_open + tool.name + calls.notation.brackets[0] for tool in self._syntax.tools]

    def _calls(self, calls: CallSyntax, after_trigger: bool = False) -> str:
        lark, syntax = self._lark, self._syntax
        if calls not in self._bodies:
            self._bodies[calls] = lark.rule(" | ".join(self._body(calls, tool) for tool in syntax.tools))
        body = self._bodies[calls]
        if syntax.formats.is_harmony:
            return body
        opening = (calls.section_open + calls.call_open).removeprefix(calls.trigger if after_trigger else "")
        call = f"{body} {lark.literal(calls.call_close)}"
        more = f"({lark.literal(calls.separator + calls.call_open)} {call})*" if syntax.parallel_calls else ""
        return f"{lark.literal(opening)} {call} {more} {lark.literal(calls.section_close)}"

    def _body(self, calls: CallSyntax, tool: Tool) -> str:
        lark, arguments = self._lark, self._arguments(calls, tool)
        if self._syntax.formats.is_harmony:  # the recipient may stand before the channel, as in the template, or after
            channel, recipient = lark.literal("<|channel|>commentary"), to_json(f" to=functions.{tool.name}")
            kind = f'(" "? {lark.literal("<|constrain|>json")} | " json")?'
            return f"({channel} {recipient} | {recipient} {channel}) {kind} {lark.literal('<|message|>')} {arguments}"
        if calls.name_close is None:
            head = ["{", '"name"', ": ", to_json(tool.name), ", ", to_json(calls.arguments_key), ": "]
            # The lexer never goes back, so where a JSON answer may start here too, both need the same lexemes.
            lexemes = head if self._request.answer is not None and not calls.trigger else ["".join(head)]
            call_id = r'(", \"id\": \"" /[0-9A-Za-z]{1,9}/ "\"")?' if calls.history_id else ""
            return f'{" ".join(map(to_json, lexemes))} {arguments} {call_id} "}}"'
        call_id = calls.id_open and f"({lark.literal(calls.id_open)} /[0-9A-Za-z]{{1,9}}/)?"
        return f"{to_json(calls.name_prefix + tool.name)} {call_id} {lark.literal(calls.name_close)} {arguments}"

    def _arguments(self, calls: CallSyntax, tool: Tool) -> str:
        parameters = (tool.parameters or {}) if self._request.enforces(tool) else _ANY_OBJECT
        key = msgspec.json.encode([parameters, tool.strict, calls.tagged, calls.notation])
        if key not in self._argument_rules:
            try:
                schema = Schema(parameters, lenient=not tool.strict)
                self._argument_rules[key] = ArgumentGrammar(self._lark, calls, schema).arguments()
            except InvalidRequestError as error:
                raise InvalidRequestError(f"Tool {tool.name}: {error}", "tools") from None
        return self._argument_rules[key]


def _answer_grammar(params: StructuredOutputsParams) -> dict[str, Any]:
    if params.json_object or params.json is not None:
        root = {"type": "object"} if params.json_object else params.json
        try:
            root = read_json(root) if isinstance(root, str) else root
        except InvalidRequestError as error:
            raise InvalidRequestError(f"The schema cannot be read. {error}") from None
        if not isinstance(root, dict):
            raise InvalidRequestError("A JSON schema must be an object.")
        schema = Schema(root, lenient=False)
        return {"json_schema": json_grammar(schema, schema.variants(root))}
    if params.regex is not None:
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(params.regex, 'd')}/"}
    if params.choice is not None:
        if not params.choice or not all(isinstance(text, str) for text in params.choice):
            raise InvalidRequestError("The grammar cannot be written: choice must hold one string or more.")
        lark = Lark({})
        return {"lark_grammar": lark.text(lark.one_of(params.choice))}
    try:
        return {"lark_grammar": any_to_lark(params.grammar or "")}
    except (RecursionError, MemoryError):
        raise
    except Exception as error:  # the GBNF reader raises bare Exceptions
        raise InvalidRequestError(f"The grammar cannot be read: {error}.") from None
