"""Gives a tool's arguments the types of its schema, for the formats that write every value as plain text."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from tokenloom.core.errors import InvalidRequestError
from tokenloom.text import schemas
from tokenloom.text.formats import to_json
from tokenloom.text.json_reader import mended_json
from tokenloom.text.schemas import Schema, Variant

_MAX_ALTERNATIVES = 256
_BUDGET = 100_000  # replies are parsed on the event loop: this is about a tenth of a second, once for a request


class ArgumentTypes:
    """What one tool's schema says about its arguments. Where it is too tangled to tell, it says nothing."""

    def __init__(self, parameters: dict[str, Any] | None) -> None:
        self._schema = Schema(parameters or {}, lenient=True, budget=_BUDGET)

    @functools.cached_property
    def _objects(self) -> list[Variant]:
        try:
            objects = self._schema.objects()
            return objects if 0 < len(objects) <= _MAX_ALTERNATIVES else [{}]
        except (InvalidRequestError, RecursionError):
            return [{}]

    @functools.cached_property
    def names(self) -> set[str]:
        return {name for variant in self._objects for name in variant.get("properties", ())}

    @functools.cached_property
    def required(self) -> set[str]:
        return schemas.common_required(self._objects)

    def is_string(self, key: str) -> bool:
        return all(self._types(variant, key) == {"string"} for variant in self._declaring(key, self._objects))

    def allows_string(self, key: str) -> bool:
        return any("string" in self._types(variant, key) for variant in self._declaring(key, self._objects))

    def depends_on_others(self, key: str) -> bool:
        """Whether the alternatives of a union give this argument different types."""
        return len({self._types(variant, key) for variant in self._declaring(key, self._objects)}) > 1

    def to_json(self, key: str, texts: Mapping[str, str]) -> str:
        """One of a call's arguments as JSON: of a type that the schema allows if it reads as one, else a string."""
        objects = self._objects
        if self.depends_on_others(key):
            objects = [variant for variant in objects if self._fits(variant, texts)] or objects
        values = [value for variant in self._declaring(key, objects) for value in self._values(variant, key)]
        return _typed(texts[key], values)

    def _fits(self, variant: Variant, texts: Mapping[str, str]) -> bool:
        """Whether a call has this alternative's keys, and its values for those that tell the alternatives apart."""
        if not texts.keys() >= set(variant.get("required", ())):
            return False
        for key, text in texts.items():
            if key not in variant.get("properties", ()) and schemas.other_properties(variant) is False:
                return False
            values = self._values(variant, key)
            if all("enum" in value for value in values):
                written = json.loads(_typed(text, values))
                if not any(written in value["enum"] for value in values):
                    return False
        return True

    def _declaring(self, key: str, objects: list[Variant]) -> list[Variant]:
        return [variant for variant in objects if key in variant.get("properties", ())] or objects

    def _types(self, variant: Variant, key: str) -> frozenset[str]:
        return frozenset(name for value in self._values(variant, key) for name in schemas.types_of(value))

    def _values(self, variant: Variant, key: str) -> list[Variant]:
        if key in variant.get("properties", ()):
            return self._variants(variant["properties"][key])
        # A client's patterns never run on the event loop, so any of them may be the one that matches.
        nodes = [*variant.get("patternProperties", {}).values(), variant.get("additionalProperties")]
        return [value for node in nodes if isinstance(node, dict) for value in self._variants(node)] or [{}]

    def _variants(self, node: Any) -> list[Variant]:
        try:
            return self._schema.variants(node) or [{}]
        except (InvalidRequestError, RecursionError):
            return [{}]


def _typed(text: str, variants: list[Variant]) -> str:
    types = {name for variant in variants for name in schemas.types_of(variant)}
    listed = [value for variant in variants for value in schemas.listed_values(variant)]
    if types == {"string"} or text in listed or (literal := mended_json(text)) is None:
        return to_json(text)
    value = json.loads(literal)
    if isinstance(value, str) and "string" not in types:  # the model put quotes around a number or a list
        return mended_json(value) or literal
    if isinstance(value, str):  # quotes are part of a string, unless the schema lists it without them
        return literal if value in listed else to_json(text)
    if "string" not in types:
        return literal
    kind = schemas.type_name(value)
    is_plain = literal == text.strip() or kind in ("boolean", "null")  # text that only mending makes JSON is text
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return literal if is_plain and is_allowed else to_json(text)
