"""Seeded schemas in the dialects of pydantic, zod and OpenAPI, each with a way to draw values that fit it."""

import random

_SCRAPS = ["a", "Zü", " ", "\n", "\t", '"', "'", "\\", "{", "}", "]", ",", "😀", "42", "true", "<b>", "`", ":"]


class RandomSchema:
    """`schema` is a tool's parameters. `draw()` gives arguments, with the keys of each object in a random order."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self._place = self.rng.choice(["$defs", "definitions", "components/schemas"])
        self._definitions = {}
        self._keys = 0
        self.schema, self.draw = self.rng.choice([self._object, self._union, self._all_of, self._referred_object])(0)
        group = self.schema
        for step in self._place.split("/"):
            group = group.setdefault(step, {})
        group.update(self._definitions)

    def _any(self, depth):
        scalars = [self._string, self._string, self._enum, self._integer, self._number, self._boolean]
        nested = [self._object, self._array, self._tuple, self._map, self._union, self._all_of, self._tree]
        make = self.rng.choice(scalars + (nested if depth < 2 else []))
        schema, draw = make(depth + 1)
        if self.rng.random() < 0.3:
            schema = self._define(schema)
        return self._nullable(schema, draw) if self.rng.random() < 0.3 else (schema, draw)

    def _define(self, schema):
        name = f"D{len(self._definitions)}"
        self._definitions[name] = schema
        reference = {"$ref": f"#/{self._place}/{name}"}
        return self.rng.choice([reference, {"allOf": [reference], "description": "It."}])

    def _nullable(self, schema, draw):
        forms = [{"anyOf": [schema, {"type": "null"}]}]
        if isinstance(schema.get("type"), str) and "allOf" not in schema:
            forms += [schema | {"nullable": True}, schema | {"type": [schema["type"], "null"]}]
        return self.rng.choice(forms), lambda: draw() if self.rng.random() < 0.7 else None

    def _string(self, depth):
        rng = self.rng
        return rng.choice(
            [
                ({"type": "string"}, lambda: "".join(rng.choices(_SCRAPS, k=rng.randint(0, 5)))),
                ({"type": "string"}, lambda: rng.choice(["007", "12", "true", "[1]", '{"a": 1}', '"q"'])),
                ({"type": "string", "pattern": r"^\d{5}$"}, lambda: str(rng.randint(10000, 99999))),
                ({"type": "string", "minLength": 1, "maxLength": 3}, lambda: "é1x"[: rng.randint(1, 3)]),
                ({"type": "string", "format": "date"}, lambda: "2024-02-03"),
            ]
        )

    def _enum(self, depth):
        values = self.rng.choice([["1", "12", "x y"], [1, 12], ["a", 2, True]])
        return {"enum": values}, lambda: self.rng.choice(values)

    def _integer(self, depth):
        bounds = self.rng.choice([{}, {"minimum": -5, "maximum": 99}, {"format": "int32"}])
        return {"type": "integer", **bounds}, lambda: self.rng.randint(-5, 99)

    def _number(self, depth):
        bounds = self.rng.choice([{}, {"minimum": 0.01, "maximum": 0.99}, {"exclusiveMinimum": 0}])
        return {"type": "number", **bounds}, lambda: self.rng.choice([0.9, 0.25, 0.01])

    def _boolean(self, depth):
        return {"type": "boolean"}, lambda: self.rng.random() < 0.5

    def _array(self, depth):
        items, draw = self._any(depth)
        least = self.rng.randint(0, 2)
        bounds = {"minItems": least, **self.rng.choice([{}, {"maxItems": 3}])}
        return {"type": "array", "items": items, **bounds}, lambda: [draw() for _ in range(self.rng.randint(least, 3))]

    def _tuple(self, depth):
        parts = [self._any(depth) for _ in range(2)]
        items = {self.rng.choice(["items", "prefixItems"]): [schema for schema, _ in parts]}
        return {"type": "array", **items, "minItems": 2, "maxItems": 2}, lambda: [draw() for _, draw in parts]

    def _map(self, depth):
        values, draw = self._any(depth)
        schema = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": values}
        return schema, lambda: {key: draw() for key in self.rng.sample(["p", "q", "r"], self.rng.randint(0, 2))}

    def _object(self, depth, fixed=None):
        parts = dict(fixed or {})
        for _ in range(self.rng.randint(1, 4)):
            self._keys += 1
            parts[f"k{self._keys}"] = self._any(depth)
        required = [key for key in parts if key in (fixed or ()) or self.rng.random() < 0.5]
        schema = {"type": "object", "properties": {key: part[0] for key, part in parts.items()}, "required": required}
        return schema, lambda: self._shuffled(
            {key: draw() for key, (_, draw) in parts.items() if key in required or self.rng.random() < 0.7}
        )

    def _referred_object(self, depth):
        schema, draw = self._object(depth)
        return self._define(schema), draw

    def _union(self, depth):
        """Only `kind` tells whether the value 42 is a string or a number."""
        branches = [
            self._object(depth, {"kind": ({"const": kind}, lambda k=kind: k), "value": ({"type": kind}, lambda v=v: v)})
            for kind, v in [("string", "42"), ("integer", 42)]
        ]
        schema = {self.rng.choice(["oneOf", "anyOf"]): [self._define(schema) for schema, _ in branches]}
        return schema | {"discriminator": {"propertyName": "kind"}}, lambda: self.rng.choice(branches)[1]()

    def _all_of(self, depth):
        (base, draw_base), (own, draw_own) = self._object(depth), self._object(depth)
        schema = self.rng.choice([{"allOf": [self._define(base), own]}, own | {"allOf": [base]}])
        return schema, lambda: self._shuffled(draw_base() | draw_own())

    def _tree(self, depth):
        node = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
        reference = self._define(node)
        node["properties"]["children"] = {"type": "array", "items": reference}
        return reference, lambda: {"children": [{"id": "2", "children": []}, {"id": "3"}], "id": "1"}

    def _shuffled(self, values):
        return dict(self.rng.sample(list(values.items()), len(values)))

    def standard(self):
        """The schema in draft 2020-12, for a validator."""

        def convert(node):
            if isinstance(node, list):
                return list(map(convert, node))
            if not isinstance(node, dict):
                return node
            node = {key: convert(value) for key, value in node.items()}
            if isinstance(node.get("items"), list):
                node["prefixItems"] = node.pop("items")
            return node | {"type": [node["type"], "null"]} if node.get("nullable") else node

        return convert(self.schema)
