"""The little that parsers and grammars must understand of JSON Schema."""

from collections.abc import Iterator
from typing import Any

_NARROWEST_RANGE = 1e-3  # in a narrower one, later decimals matter
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def properties(schema: Any) -> dict[str, Any]:
    found = schema.get("properties") if isinstance(schema, dict) else None
    return found if isinstance(found, dict) else {}


def allowed_types(schema: Any, root: Any) -> set[str]:
    """The JSON types that a schema names, with integers as numbers. Empty if it names none."""
    types: set[str] = set()
    for branch in branches(schema, root):
        declared = branch.get("type")
        types.update(name for name in _listed(declared) or [declared] if isinstance(name, str))
        types.update(map(type_name, listed_values(branch)))
        if branch.get("nullable") is True:
            types.add("null")
    return {"number" if name == "integer" else name for name in types}


def listed_values(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def branches(schema: Any, root: Any) -> list[dict[str, Any]]:
    """A schema and those that it refers to or combines, for the same value. Each comes once, even in a cycle."""
    found = [schema] if isinstance(schema, dict) else []
    seen = {id(schema)}
    for node in found:
        combined = (child for key in ("anyOf", "oneOf", "allOf") for child in _listed(node.get(key)))
        for child in (_referred(node, root), *combined):
            if isinstance(child, dict) and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def close_objects(schema: dict[str, Any]) -> None:
    """Allow only the listed keys in objects that do not say otherwise: given the chance, models invent more."""
    nodes = list(_subschemas(schema))
    if any("allOf" in node or (properties(node) and node.keys() & {"$ref", "anyOf", "oneOf"}) for node in nodes):
        return  # an object's keys are spread over several schemas
    for node in nodes:
        listed = properties(node)
        needs_more = "patternProperties" in node or "minProperties" in node
        if listed and not needs_more and all(str(key) in listed for key in _listed(node.get("required"))):
            node.setdefault("additionalProperties", False)


def limit_decimals(schema: dict[str, Any]) -> None:
    """Give numbers in a range nine decimal places at most, so that a model cannot add digits for ever.

    Other numbers are left alone, since this would cost them their exponent.
    """
    for node in _subschemas(schema):
        low: Any = node.get("minimum", node.get("exclusiveMinimum"))
        high: Any = node.get("maximum", node.get("exclusiveMaximum"))
        if not all(isinstance(bound, int | float) and abs(bound) <= 2**53 for bound in (low, high)):
            continue
        is_wide = high - low >= _NARROWEST_RANGE
        is_plain = not node.keys() & {"multipleOf", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
        if is_wide and is_plain and "number" in (_listed(node.get("type")) or [node.get("type")]):
            node["multipleOf"] = 1e-9


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get("items"), schema.get("additionalProperties")]
    for key in ("properties", "$defs", "definitions", "anyOf", "oneOf", "prefixItems"):
        group = schema.get(key)
        children += group.values() if isinstance(group, dict) else _listed(group)
    for child in children:
        yield from _subschemas(child)


def _referred(schema: dict[str, Any], root: Any) -> Any:
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
