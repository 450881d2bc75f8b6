"""Writes the grammar of a tool's arguments, in which the keys of every object may come in any order.

llguidance's JSON compiler fixes that order, and a model that skips ahead then loses arguments. So objects and arrays
are written here, and it gets only the other values.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import llguidance

from tokenloom.core.errors import InvalidRequestError
from tokenloom.text import schemas
from tokenloom.text.formats import PYTHON, CallSyntax, TaggedArguments, to_json
from tokenloom.text.json_grammar import enforceable, grammar_problem, json_grammar
from tokenloom.text.lark import ANY_TEXT, Lark
from tokenloom.text.schemas import Schema, Variant

_COMMA = '"," " "?'
_JSON_KEY = r'/"([^"\\\x00-\x1F]|\\["\\\/bfnrt])*"/'
_BARE_KEY = r"/[A-Za-z0-9_$@][A-Za-z0-9_$@.\/-]*/"
_TAGGED_KEY = r"""/[^<>"'\s]([^<>"\n]{0,200}[^<>"'\s])?/"""
_SCALARS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/",
    "boolean": "/true|false/",
    "null": '"null"',
}
_PYTHON_CONSTANTS = {"boolean": [True, False], "null": [None]}
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_PLAIN_GROUP = re.compile(r"\((?:\?:|(?!\?))(.*)\)", re.DOTALL)
_FLAGS = re.compile(r"\(\?[is]+\)")


class ArgumentGrammar:
    """The rules for one tool in one call syntax."""

    def __init__(self, lark: Lark, syntax: CallSyntax, schema: Schema) -> None:
        self._lark = lark
        self._syntax = syntax
        self._notation = syntax.notation
        self._schema = schema
        self._is_union = len(schema.objects()) > 1
        self._rules: dict[int, str] = {}
        self._waiting: list[tuple[str, list[Variant]]] = []

    def arguments(self) -> str:
        objects = enforceable(self._schema, self._schema.objects())
        written = [rule for variant in objects if (rule := self._root(variant)) is not None]
        if not written:
            raise InvalidRequestError("The schema allows no object of arguments.")
        for name, variants in self._waiting:  # it grows meanwhile
            self._lark.define(name, self._alternatives(variants))
        return self._lark.rule(" | ".join(rule or '""' for rule in written))

    def _root(self, variant: Variant) -> str | None:
        if not variant.get("properties") and variant.keys() <= {"type", "properties", "required"}:
            variant = variant | {"additionalProperties": bool(variant.get("required"))}  # a tool without parameters
        if (tags := self._syntax.tagged) is not None:
            return self._members(variant, tags)
        if self._is_for_llguidance(variant | {"type": ["object"]}, "object") and self._notation != PYTHON:
            return self._json([variant | {"type": ["object"]}])
        members = self._members(variant, None, is_root=True)
        opening, closing = map(to_json, self._notation.brackets)
        return None if members is None else f"{opening} {members} {closing}"

    def _members(self, variant: Variant, tags: TaggedArguments | None, is_root: bool = False) -> str | None:
        """An object's keys and values, or None if no object fits."""
        others = schemas.other_properties(variant)
        required = dict.fromkeys(variant.get("required", ()))
        properties = dict(variant.get("properties", {}))
        if not _has_simple_counts(variant) and not self._schema.lenient:
            raise InvalidRequestError("minProperties and maxProperties cannot be enforced in this model's tool calls.")
        patterns = variant.get("patternProperties", {})
        properties |= {key: bool(patterns) or others for key in required if key not in properties}
        members = {
            key: self._member(self._key(key, tags, is_root), node, tags, is_root)
            for key, node in properties.items()
            if self._schema.variants(node)
        }
        if not members.keys() >= required.keys():
            return None
        free = [(_search_regex(pattern), node) for pattern, node in patterns.items()] + [("", others)]
        repeatable = [
            self._member(self._other_key(list(properties), regex, tags, is_root), node, tags, is_root)
            for regex, node in free
            if self._schema.variants(node)
        ]
        optional = [rule for key, rule in members.items() if key not in required]
        least = min(variant.get("minProperties", 0), 1)
        return self._lark.any_order(
            [members[key] for key in required], optional, repeatable, "" if tags else _COMMA, least
        )

    def _has_bare_keys(self, is_root: bool) -> bool:
        return bool(self._notation.quote) or (is_root and self._notation == PYTHON)

    def _key(self, key: str, tags: TaggedArguments | None, is_root: bool) -> str:
        if tags is None and self._notation == PYTHON and not re.fullmatch(_BARE_KEY[1:-1], key):
            return to_json(to_json(key))
        return to_json(key if tags or self._has_bare_keys(is_root) else to_json(key))

    def _other_key(self, listed: list[str], regex: str, tags: TaggedArguments | None, is_root: bool) -> str:
        is_quoted = not (tags or self._has_bare_keys(is_root))
        parts = [_TAGGED_KEY if tags else _JSON_KEY if is_quoted else _BARE_KEY]
        if regex and not is_quoted and not grammar_problem(f"start: {regex}"):
            parts.append(regex)
        if listed:
            parts.append("~" + self._lark.one_of(map(to_json, listed) if is_quoted else listed))
        return self._lark.rule(" & ".join(parts), terminal=True)

    def _member(self, key: str, node: Any, tags: TaggedArguments | None, is_root: bool) -> str:
        if tags is not None:
            return self._lark.rule(f"{self._lark.literal(tags.key_open)} {key} {self._tagged_value(node, tags)}")
        assign = to_json(self._notation.assign if is_root else ":")
        return self._lark.rule(f'{key} {assign} " "? {self._value(node)}')

    def _value(self, node: Any) -> str:
        variants = self._schema.variants(node)
        if all(variant.keys() <= {"type"} for variant in variants) and not self._notation.quote:
            return self._lark.rule(self._alternatives(variants))  # so that a thousand plain fields share one rule
        if id(variants) not in self._rules:
            self._rules[id(variants)] = name = self._lark.new_name()
            self._waiting.append((name, variants))
        return self._rules[id(variants)]

    def _alternatives(self, variants: list[Variant]) -> str:
        written, left = [], []
        for variant, kind in self._by_type(variants):
            if self._is_for_llguidance(variant, kind):
                left.append(variant)
            elif (rule := self._own_value(variant, kind)) is not None:
                written.append(rule)
        if self._notation == PYTHON:
            written += self._python_constants(left)
        if not (written or left):
            raise InvalidRequestError("A part of the schema allows no value.")
        return " | ".join([*written, self._json(left)] if left else written)

    def _by_type(self, variants: list[Variant]) -> Iterator[tuple[Variant, str]]:
        """The variants, split so that each has one type."""
        for variant in enforceable(self._schema, variants):
            for kind in schemas.types_of(variant):
                listed = [value for value in schemas.listed_values(variant) if schemas.type_name(value) == kind]
                yield variant | {"type": [kind]} | ({"enum": listed} if listed else {}), kind

    def _is_for_llguidance(self, variant: Variant, kind: str) -> bool:
        if kind not in ("object", "array"):
            if variant.keys() == {"type", "enum"}:  # a terminal is compiled much faster
                return False
            return kind != "string" or not self._notation.quote
        if self._notation.quote:
            return False
        if "enum" in variant:
            return True
        if kind == "array":
            return not variant.keys() & {"items", "prefixItems"}
        if variant.get("properties") and self._schema.lenient:
            return False
        is_free = not variant.get("properties") and not isinstance(variant.get("additionalProperties"), dict)
        return is_free or "patternProperties" in variant or not _has_simple_counts(variant)

    def _own_value(self, variant: Variant, kind: str) -> str | None:
        lark, quote, is_python = self._lark, self._notation.quote, self._notation == PYTHON
        if "enum" in variant and not quote:
            return " | ".join([self._scalar(variant), *self._python_constants([variant] if is_python else [])])
        if "enum" in variant:
            return " | ".join(lark.literal(self._notation.literal(value)) for value in variant["enum"])
        if kind == "string":
            return f"{lark.literal(quote)} {lark.text_until(quote, self._raw_string(variant, quote) or ANY_TEXT)}"
        if kind == "object":
            members = self._members(variant, None)
            return None if members is None else f'"{{" {members} "}}"'
        items = self._items(variant)
        return None if items is None else f'"[" {items} "]"'

    def _items(self, variant: Variant) -> str | None:
        """An array's items with their commas, or None if no array fits."""
        prefix, others = variant.get("prefixItems", []), variant.get("items", True)
        least, most = int(variant.get("minItems", 0)), variant.get("maxItems")
        for index, node in enumerate([*prefix, others]):
            if not self._schema.variants(node):
                most = index if most is None else min(most, index)
        if most is not None and (most := int(most)) < least:
            return None
        leading = (prefix or [others])[:most]
        rule = ""
        if most is None or most > len(leading):
            counts = f"{max(least - len(leading), 0)},{'' if most is None else most - len(leading)}"
            rule = f"({_COMMA} {self._value(others)}){{{counts}}}"
        for index, node in reversed(list(enumerate(leading))):
            rule = self._lark.rule(f"{_COMMA if index else ''} {self._value(node)} {rule}")
            rule += "" if index < least else "?"
        return rule

    def _tagged_value(self, node: Any, tags: TaggedArguments) -> str:
        """All that follows a key: the rest of the opening tag, the value, and the closing tag."""
        lark, closer = self._lark, tags.value_close.strip()
        typed = list(self._by_type(self._schema.variants(node)))
        strings = [variant for variant, kind in typed if kind == "string"]
        others = [variant for variant, kind in typed if kind != "string"]
        string_head, json_head = (
            lark.literal(tags.label_open + label + tags.key_close.rstrip("\n"))
            for label in (tags.string_label, tags.json_label)
        )
        if tags.label_open and not tags.json_label:
            names = lark.one_of(["integer", *(name for name in schemas.TYPES if name != "string")])
            json_head = f"{lark.literal(tags.label_open)} {names} {lark.literal(tags.key_close)}"
        before = '"\\n"' if tags.key_close.endswith("\n") else ""
        ending = lark.literal(tags.value_close.partition(closer)[2])
        raw = [self._raw_string(variant, closer) for variant in strings]
        choices = []
        # Where another alternative takes this key as free text, the lexer reads up to the closing tag in one piece.
        if self._is_union and (scalars := [regex for variant in others if (regex := self._scalar(variant))]):
            text = lark.rule(f"{before} ({' | '.join(scalars)})", terminal=True)
            choices.append(f"{json_head} {lark.text_until(tags.value_close.rstrip(), text)} {ending}")
        if "" in raw:
            choices.append(f"{string_head} {lark.text_until(closer)} {ending}")
        elif raw:
            text = lark.rule(f"{before} ({' | '.join(raw)})", terminal=True)
            choices.append(f"{string_head} {lark.text_until(tags.value_close.rstrip(), text)} {ending}")
        if others and ("" not in raw or tags.label_open):  # free text includes all JSON
            value = lark.rule(" | ".join([self._alternatives(others), *self._python_constants(others)]))
            choices.append(f"{json_head} {before and before + '?'} {value} {lark.literal(tags.value_close)}")
        return lark.rule(" | ".join(choices))

    def _scalar(self, variant: Variant) -> str:
        """A terminal for the JSON of a variant, or "" if it takes more than a plain regex."""
        if "enum" in variant:
            return self._lark.one_of(map(to_json, variant["enum"]))
        return _SCALARS.get(variant["type"][0], "") if variant.keys() == {"type"} else ""

    def _raw_string(self, variant: Variant, closer: str) -> str:
        """A terminal for a string in which nothing is escaped, or "" if any text will do."""
        if "enum" in variant:
            return self._lark.one_of(variant["enum"])
        parts = [_search_regex(part["pattern"]) for part in (variant, *variant.get("also", ())) if "pattern" in part]
        if variant.keys() & {"minLength", "maxLength"}:
            most = int(variant["maxLength"]) if "maxLength" in variant else ""
            parts.append(f"/(?s:.{{{int(variant.get('minLength', 0))},{most}}})/")
        if not parts:
            return ""
        return self._lark.rule(" & ".join([*parts, f"~({ANY_TEXT} {to_json(closer)} {ANY_TEXT})"]), terminal=True)

    def _python_constants(self, variants: list[Variant]) -> list[str]:
        """True, False and None, as far as these variants allow them: templates print them so, and models follow."""
        allowed = (
            variant.get("enum", constants)
            for variant in variants
            if (constants := _PYTHON_CONSTANTS.get(variant["type"][0]))
        )
        return [to_json(repr(value)) for values in allowed for value in values]

    def _json(self, variants: list[Variant]) -> str:
        return self._lark.rule("%json " + json.dumps(json_grammar(self._schema, variants)))


def _has_simple_counts(variant: Variant) -> bool:
    """Whether an object's limits on its number of keys ask for no more than one key, or follow from the rest."""
    is_closed = schemas.other_properties(variant) is False and "patternProperties" not in variant
    most = len(variant.get("properties", ())) if is_closed else float("inf")
    least = max(len(variant.get("required", ())), 1)
    return bool(variant.get("minProperties", 0) <= least and variant.get("maxProperties", most) >= most)


def _search_regex(pattern: str) -> str:
    """A Lark regex for the texts in which a schema's pattern is found: anywhere, unless it is anchored."""
    flags = found[0] if (found := _FLAGS.match(pattern)) else ""
    return f"/{llguidance.regex_to_lark(flags + _unanchored(pattern.removeprefix(flags)), 'dw')}/"


def _unanchored(pattern: str) -> str:
    branches: list[list[str]] = [[]]  # of their parts outside any group, where a group is one part
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        if depth:
            branches[-1][-1] += part
        elif part == "|":
            branches.append([])
        else:
            branches[-1].append(part)
        depth += {"(": 1, ")": -1}.get(part, 0)
    texts = []
    for parts in branches:
        if len(parts) == 1 and (group := _PLAIN_GROUP.fullmatch(parts[0])):
            texts.append(_unanchored(group[1]))
            continue
        start = "" if parts[:1] == ["^"] else "(?s:.*)"
        end = "" if parts[-1:] == ["$"] else "(?s:.*)"
        texts.append(f"{start}(?:{''.join(parts[0 if start else 1 : None if end else -1])}){end}")
    return "|".join(texts)
