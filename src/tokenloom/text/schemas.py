"""The one reader of JSON Schema, for the types of tool arguments and for grammars alike.

It takes drafts 4 to 2020-12 and OpenAPI's dialect. Everything else sees only variants: a variant is a 2020-12 schema
with no reference or combinator at its top, in which `type` and `enum` are lists. A value fits a schema if it fits one
of its variants.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

from tokenloom.core.errors import InvalidRequestError

Variant = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_TYPE_ALIASES = {kind.__name__: name for kind, name in _TYPE_OF.items()} | {"none": "null"}  # in tools written by hand
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
# Keywords that restrict a value, and that no grammar of ours enforces.
UNENFORCEABLE = frozenset(
    {"not", "if", "contains", "uniqueItems", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"}
)
_KEYWORDS: dict[str, Any] = {
    **dict.fromkeys([*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf"], int | float),
    **dict.fromkeys(["items", "additionalProperties", "unevaluatedProperties"], dict | bool),
    **dict.fromkeys(["properties", "patternProperties"], dict),
    **dict.fromkeys(["enum", "required", "prefixItems"], list),
    **dict.fromkeys(["pattern", "format"], str),
    **dict.fromkeys(UNENFORCEABLE, object),
}
_ANNOTATIONS = ("title", "description", "default")
_NODE_COST = 10  # of the budget, in which merging one property costs 1
_COMBINATORS = ("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf")


class Schema:
    """A schema document. Its parts are resolved when they are asked for, and only once."""

    def __init__(self, root: Any, *, lenient: bool, budget: float = math.inf) -> None:
        """`lenient`: what is malformed allows anything, and is no error. `budget` bounds the work."""
        self.root = root
        self.lenient = lenient
        self._budget = budget
        self._variants: dict[int, tuple[Any, list[Variant]]] = {}  # with the node, which keeps its id taken
        self._intersections: dict[tuple[int, int], Variant] = {}

    def variants(self, node: Any) -> list[Variant]:
        """The variants of a part of this schema. Each node, and each plain reference to it, gives the same list."""
        if id(node) not in self._variants:
            self._variants[id(node)] = node, []  # a reference that leads only to itself allows nothing
            try:
                self._variants[id(node)] = node, self._expand(node)
            except Exception:
                del self._variants[id(node)]
                raise
        return self._variants[id(node)][1]

    def objects(self) -> list[Variant]:
        """The variants of the root that describe an object, as a tool's parameters do."""
        return [variant for variant in self.variants(self.root) if "object" in variant.get("type", TYPES)]

    def _expand(self, node: Any) -> list[Variant]:
        if not isinstance(node, dict):
            if not isinstance(node, bool):
                self._malformed(f"{node!r:.40} stands where a schema should")
            return [] if node is False else [{}]
        if node.get("not") in ({}, True):  # zod's `never` and `undefined`
            return []
        self._spend(_NODE_COST)
        own = self._own_keywords(node)
        factors: list[list[Variant]] = []
        for key, value in node.items():  # in the order written, which becomes the order of the properties
            if key == "properties":
                factors.append([own])
            elif key in _COMBINATORS:
                factors += self._factors(key, value)
        if "properties" not in node and (own or not factors):
            factors.append([own])
        variants = functools.reduce(self._product, factors)
        return [*variants, {"type": ["null"]}] if node.get("nullable") is True and variants != [{}] else variants

    def _factors(self, key: str, value: Any) -> list[list[Variant]]:
        if key.startswith("$"):
            return [self.variants(self._referred(value))]
        if not isinstance(value, list):
            self._malformed(f"{key} must be a list")
            return []
        parts = [self.variants(part) for part in value]
        if key == "allOf":
            return parts
        self._spend(sum(map(len, parts)))
        return [list({id(variant): variant for part in parts for variant in part}.values())]

    def _product(self, left: list[Variant], right: list[Variant]) -> list[Variant]:
        merged = (self._merge(one, other) for one in left for other in right)
        return [variant for variant in merged if variant.get("type") != [] and variant.get("enum") != []]

    def _merge(self, one: Variant, other: Variant) -> Variant:
        """The variant for the values that fit both."""
        self._spend(
            1 + sum(len(part.get(key, ())) for part in (one, other) for key in ("properties", "required", "enum"))
        )
        merged = one | other
        for key in one.keys() & other.keys() - {"properties", "prefixItems"}:
            ours, theirs = one[key], other[key]
            if key in _LOWER_BOUNDS or key in _UPPER_BOUNDS:
                merged[key] = max(ours, theirs) if key in _LOWER_BOUNDS else min(ours, theirs)
            elif key == "type":
                common = (name for name in (*ours, *theirs) if allows_type(one, name) and allows_type(other, name))
                merged[key] = list(dict.fromkeys(common))
            elif key == "enum":
                self._spend(len(ours) * len(theirs) // 100)
                merged[key] = [value for value in ours if value in theirs]
            elif key == "required":
                merged[key] = list(dict.fromkeys(ours + theirs))
            elif key in ("items", "additionalProperties"):
                merged[key] = self._both(ours, theirs)
            elif key == "patternProperties":
                merged[key] = {name: self._both(ours.get(name, True), theirs.get(name, True)) for name in ours | theirs}
            elif key == "also":
                merged[key] = ours + theirs
        for key in ("pattern", "format", "multipleOf"):  # two of these have no simpler form than both
            if key in one and merged[key] != one[key]:
                merged["also"] = [*merged.get("also", ()), {key: one[key]}]
        if "properties" in merged:
            required = set(merged.get("required", ()))
            merged["properties"] = {
                name: self._both(*(_merged_property(part, name, name in required) for part in (one, other)))
                for name in one.get("properties", {}) | other.get("properties", {})
            }
        if "prefixItems" in merged:
            count = max(len(part.get("prefixItems", ())) for part in (one, other))
            self._spend(count)
            merged["prefixItems"] = [self._both(_item(one, index), _item(other, index)) for index in range(count)]
        return merged

    def _both(self, one: Any, other: Any) -> Any:
        """A node for the values that fit two nodes. A pair always gives the same one, so that recursion can end."""
        if one is True or other is False or one is other:
            return other
        if other is True or one is False:
            return one
        return self._intersections.setdefault((id(one), id(other)), {"allOf": [one, other]})

    def _own_keywords(self, node: dict[str, Any]) -> Variant:
        """A node's own restrictions, as draft 2020-12 spells them."""
        node = dict(node)
        if isinstance(node.get("items"), list):
            node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(node.get(exclusive), bool):
                node[exclusive] = node.pop(bound, None) if node[exclusive] else None
        if "const" in node:
            node["enum"] = [node["const"]]
        if isinstance(node.get("required"), bool):  # draft 3 put it on the property
            del node["required"]
        own: Variant = {}
        for key, value in node.items():
            if key in _KEYWORDS and value is not None:
                if isinstance(value, _KEYWORDS[key]):
                    own[key] = value
                else:
                    self._malformed(f"{key} cannot be {value!r:.40}")
        if "required" in own:
            own["required"] = [str(name) for name in own["required"]]
        if own.get("uniqueItems") is False:
            del own["uniqueItems"]
        if types := self._types(node.get("type")):
            own["type"] = types
        if "propertyNames" in own:
            self._restate_property_names(own)
        return own

    def _types(self, declared: Any) -> list[str]:
        names = declared if isinstance(declared, list) else [] if declared is None else [declared]
        types = [_TYPE_ALIASES.get(name, name) for name in (str(name).lower() for name in names)]
        for unknown in set(types) - {*TYPES, "integer"}:
            self._malformed(f"{unknown!r:.40} is not a type")
            return []
        return types

    def _restate_property_names(self, own: Variant) -> None:
        """State the keys of a map, as zod and pydantic write them, with keywords that grammars know."""
        names = self.variants(own["propertyNames"])
        values = own.get("additionalProperties", True)
        if any(name.keys() <= {"type"} for name in names):
            del own["propertyNames"]
        elif all("enum" in name for name in names) and not own.keys() & {"properties", "patternProperties"}:
            own["properties"] = {str(key): values for name in names for key in name["enum"]}
            own["additionalProperties"] = False
            del own["propertyNames"]
        elif all(name.keys() - {"type"} == {"pattern"} for name in names) and "properties" not in own:
            own["patternProperties"] = {name["pattern"]: values for name in names}
            own["additionalProperties"] = False
            del own["propertyNames"]

    def _referred(self, reference: Any) -> Any:
        from referencing.exceptions import Unresolvable

        try:
            is_pointer = reference == "#" or reference.startswith("#/")
            registry = self._registry if is_pointer else self._indexed_registry
            return registry.resolver().lookup(reference).contents
        except (Unresolvable, AttributeError, TypeError, ValueError):  # the library trusts a schema's shape
            self._malformed(f"$ref {reference!r:.80} points to nothing in it")
            return True

    @functools.cached_property
    def _registry(self) -> Any:
        """The document for the `referencing` library. It has no way to fetch, so no reference leaves it."""
        from referencing import Registry
        from referencing.jsonschema import DRAFT202012, specification_with

        draft = specification_with(str(self.root.get("$schema")), default=DRAFT202012)
        return Registry().with_resource("", draft.create_resource(self.root))

    @functools.cached_property
    def _indexed_registry(self) -> Any:
        """The registry with the document's anchors and ids. Without it, each lookup would search for them again."""
        try:
            return self._registry.crawl()
        except (AttributeError, TypeError, ValueError):
            return type(self._registry)()

    def _malformed(self, problem: str) -> None:
        if not self.lenient:
            raise InvalidRequestError(f"The schema is not valid: {problem}.")

    def _spend(self, amount: int) -> None:
        self._budget -= amount
        if self._budget < 0:
            raise InvalidRequestError("The schema combines too many alternatives.")

    def inlined(self, node: Any, within: tuple[int, ...] = ()) -> Any:
        """A node without references or allOf, to show to a model. Where it recurs, only the type is left."""
        if not isinstance(node, dict):
            return {}
        variants = self.variants(node)
        self._spend(1 + len(variants))
        if id(variants) in within:
            shown = [{"type": variant["type"]} if "type" in variant else {} for variant in variants]
        else:
            shown = [self._inlined_variant(variant, (*within, id(variants))) for variant in variants]
        shown = [part | {"type": part["type"][0]} if len(part.get("type", ())) == 1 else part for part in shown]
        notes = {key: node[key] for key in _ANNOTATIONS if key in node}
        return (shown[0] if len(shown) == 1 else {"oneOf": shown}) | notes

    def _inlined_variant(self, variant: Variant, within: tuple[int, ...]) -> Variant:
        shown = {key: value for key, value in variant.items() if key != "also" and key not in UNENFORCEABLE}
        for key in ("items", "additionalProperties"):
            if isinstance(shown.get(key), dict):
                shown[key] = self.inlined(shown[key], within)
        if "properties" in shown:
            shown["properties"] = {name: self.inlined(part, within) for name, part in shown["properties"].items()}
        return shown


def type_name(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")


def allows_type(variant: Variant, name: str) -> bool:
    types = variant.get("type", TYPES)
    return name in types or (name == "integer" and "number" in types)


def types_of(variant: Variant) -> list[str]:
    """The types of a variant's values. Where it names none, they are those that its keywords are about."""
    if "enum" in variant:
        return list(dict.fromkeys(map(type_name, listed_values(variant))))
    if "type" in variant:
        return list(variant["type"])
    return ["object"] if "properties" in variant else ["array"] if "items" in variant else list(TYPES)


def listed_values(variant: Variant) -> list[Any]:
    return [value for value in variant.get("enum", ()) if allows_type(variant, type_name(value))]


def other_properties(variant: Variant) -> Any:
    """The schema of the keys that an object does not list.

    One that lists properties gets no others unless it says so: given the chance, models invent more.
    """
    listed = variant.get("properties", {})
    needs_more = variant.get("minProperties", 0) > len(listed) or not listed.keys() >= set(variant.get("required", ()))
    default = variant.get("unevaluatedProperties", not listed or needs_more or "patternProperties" in variant)
    return variant.get("additionalProperties", default)


def common_required(variants: Iterable[Variant]) -> set[str]:
    """The keys that every one of these objects requires."""
    required = [set(variant.get("required", ())) for variant in variants]
    return set.intersection(*required) if required else set()


def _merged_property(variant: Variant, name: str, is_required: bool) -> Any:
    if name in variant.get("properties", {}):
        return variant["properties"][name]
    others = variant.get("additionalProperties", True)
    # zod closes both halves of an intersection. Read to the letter, no value would fit.
    return True if "patternProperties" in variant or (others is False and is_required) else others


def _item(variant: Variant, index: int) -> Any:
    prefix = variant.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else variant.get("items", True)
