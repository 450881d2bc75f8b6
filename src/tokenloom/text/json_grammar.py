"""Restates a schema for llguidance's JSON compiler, within what it supports and around its known faults."""

import functools
import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import llguidance

from tokenloom.core.errors import InvalidRequestError
from tokenloom.text import schemas
from tokenloom.text.schemas import Schema, Variant

# At most one space after a separator: a model that may write any whitespace may never stop.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_CHILD_KEYWORDS = {"properties", "patternProperties", "additionalProperties", "items", "prefixItems"}
_SCALAR_KEYWORDS = ("pattern", "format", "also", "multipleOf", "minLength", "maxLength")
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a float, whose whole part must fit 64 bits
_STEP = 1e-9
_NARROWEST_RANGE = 1e-3  # in a narrower one, later decimals matter

# Formats that pydantic, zod and OpenAPI write and llguidance does not know, as keywords that it does.
_BASE64 = {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"}
_FORMATS: dict[str, dict[str, str]] = {
    **{name: {} for name in ("binary", "password", "path", "file-path", "directory-path", "uri-reference")},
    **dict.fromkeys(["byte", "base64"], _BASE64),
    **{name: {"format": "uri"} for name in ("url", "iri", "multi-host-uri")},
    **{f"uuid{version}": {"format": "uuid"} for version in range(1, 9)},
    "guid": {"format": "uuid"},
    "idn-email": {"format": "email"},
    "ipvanyaddress": {"format": "ipv4"},
}


def json_grammar(schema: Schema, variants: list[Variant]) -> dict[str, Any]:
    """A document of its own for some variants of a schema."""
    definitions: dict[str, Any] = {}
    names: dict[int, str] = {}
    waiting: list[list[Variant]] = []

    def refer(node: Any) -> Any:
        found = schema.variants(node)
        if not found or (len(found) == 1 and not found[0].keys() & {*_CHILD_KEYWORDS, "enum"}):
            return union(found)
        if id(found) not in names:
            names[id(found)] = f"d{len(names)}"
            waiting.append(found)
        return {"$ref": f"#/$defs/{names[id(found)]}"}

    def union(alternatives: list[Variant]) -> Any:
        parts = [part for variant in enforceable(schema, alternatives) for part in restate(variant)]
        return parts[0] if len(parts) == 1 else {"anyOf": parts} if parts else False

    def restate(variant: Variant) -> list[Variant]:
        part = {key: value for key, value in variant.items() if key != "unevaluatedProperties"}
        for key in part.keys() & {"properties", "patternProperties"}:
            part[key] = {name: refer(node) for name, node in variant[key].items()}
        if "prefixItems" in part:
            part["prefixItems"] = list(map(refer, variant["prefixItems"]))
        if "items" in part:
            part["items"] = refer(variant["items"])
        if (others := schemas.other_properties(variant)) is not True:
            part["additionalProperties"] = others if others is False else refer(others)
        if "enum" not in part and "type" not in part and part.keys() & {"properties", "items"}:
            part["type"] = schemas.types_of(variant)
        return _with_exact_numbers(_spelled(part))

    document = {"anyOf": [union(variants)]}
    for found in waiting:  # it grows meanwhile
        definitions[names[id(found)]] = union(found)
    return document | {"$defs": definitions, "x-guidance": _OPTIONS}


def enforceable(schema: Schema, variants: list[Variant]) -> list[Variant]:
    """The variants as a grammar can hold them. What it cannot is skipped if the schema is lenient, else refused."""
    kept, problem = [], ""
    for variant in variants:
        for keyword in sorted(variant.keys() & schemas.UNENFORCEABLE):
            if not schema.lenient:
                raise InvalidRequestError(f"The schema's keyword {keyword} cannot be enforced. Leave it out.")
            variant = _without(variant, keyword)
        if "format" in variant and (variant["format"] in _FORMATS or not schemas.allows_type(variant, "string")):
            variant = _FORMATS.get(variant["format"], {}) | _without(variant, "format")
        variant = _with_usable_bounds(variant)
        # zod states a format twice, once as a pattern that may look ahead.
        fallbacks = [_without(variant, "pattern")] if schema.lenient or "format" in variant else []
        if schema.lenient:
            fallbacks += [_without(variant, "format"), _without(variant, *_SCALAR_KEYWORDS, *_BOUNDS)]
        usable = next((option for option in (variant, *fallbacks) if not _scalar_problem(option)), None)
        if usable is None:
            problem = _scalar_problem(variant)
        else:
            kept.append(usable)
    # Another alternative may do, as a number does for pydantic's Decimal. Null alone does not.
    if problem and all(schemas.types_of(variant) == ["null"] for variant in kept):
        raise InvalidRequestError(f"The schema cannot be enforced: {problem}")
    return kept


def grammar_problem(grammar: str) -> str:
    """Why llguidance refuses a grammar, or "" if it does not."""
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    return " ".join(messages[0].split())[:300] if is_error else ""


def _scalar_problem(variant: Variant) -> str:
    keywords = {key: variant[key] for key in (*_SCALAR_KEYWORDS, *_BOUNDS) if key in variant}
    if not keywords:
        return ""
    return _json_problem(json.dumps(_spelled(keywords) | {"type": variant.get("type", schemas.TYPES)}))


@functools.lru_cache(maxsize=256)
def _json_problem(schema: str) -> str:
    return grammar_problem(f'{{"grammars": [{{"json_schema": {schema}}}]}}')


def _with_usable_bounds(variant: Variant) -> Variant:
    """Narrows a range as wide as int64's or a float's, which schemas made from typed code state."""
    narrowed = {}
    for key in variant.keys() & _BOUNDS:
        sign = -1 if key in ("minimum", "exclusiveMinimum") else 1
        if sign * variant[key] > _LARGEST_BOUND:
            narrowed[key] = sign * _LARGEST_BOUND
    return variant | narrowed if narrowed else variant


def _without(variant: Variant, *keywords: str) -> Variant:
    return {key: value for key, value in variant.items() if key not in keywords}


def _spelled(variant: Variant) -> Variant:
    return _without(variant, "also") | {"allOf": variant["also"]} if "also" in variant else variant


def _with_exact_numbers(variant: Variant) -> list[Variant]:
    """A variant, as alternatives in which llguidance allows just the numbers in its range.

    It lets an exclusive whole bound through (1 in 1 < x < 1.5), and cannot end a number that is the start of a bound
    (0.9 in x <= 0.99).
    """
    if "enum" in variant or "number" not in variant.get("type", ()) or not variant.keys() & set(_BOUNDS):
        return [variant]
    variant = dict(variant)
    low = max(variant.get("minimum", -math.inf), variant.get("exclusiveMinimum", -math.inf))
    high = min(variant.get("maximum", math.inf), variant.get("exclusiveMaximum", math.inf))
    if low < high and max(abs(low), abs(high)) <= 2**53:
        is_wide = high - low >= _NARROWEST_RANGE
        step = Decimal(str(_STEP if is_wide else 10 ** (math.floor(math.log10(high - low)) - 6)))
        if low == variant.get("exclusiveMinimum") and (above := float(Decimal(str(low)) + step)) > low:
            variant = _without(variant, "exclusiveMinimum") | {"minimum": (low := above)}
        if high == variant.get("exclusiveMaximum") and (below := float(Decimal(str(high)) - step)) < high:
            variant = _without(variant, "exclusiveMaximum") | {"maximum": (high := below)}
        if is_wide:  # so that a model cannot add digits for ever. Other numbers would lose their exponent by it
            variant.setdefault("multipleOf", _STEP)
    starts = {start for bound in (low, high) if math.isfinite(bound) for start in _starts(bound)}
    rest = _without(variant, *_BOUNDS) | {"type": "number"}
    step = Decimal(str(variant.get("multipleOf", 0)))
    return [
        variant,
        *(
            rest | {"minimum": start, "maximum": start}
            for start in sorted(starts)
            if low <= start <= high and start not in (variant.get("exclusiveMinimum"), variant.get("exclusiveMaximum"))
            if not step or (Decimal(str(start)) / step) == (Decimal(str(start)) / step).to_integral_value()
        ),
    ]


def _starts(bound: float) -> Iterator[float]:
    """The numbers that a bound is cut to after each of its decimals but the last."""
    whole, _, decimals = format(Decimal(str(bound)), "f").partition(".")
    return (float(f"{whole}.{decimals[:count]}") for count in range(1, len(decimals)))
