"""Writes the llguidance grammar of a constrained reply, and checks it before the engine sees it."""

import json
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.sampling_params import StructuredOutputsParams

# At most one space after a separator: with free whitespace, a model may never leave it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}


def answer_grammar(params: StructuredOutputsParams) -> dict[str, Any]:
    """One entry of llguidance's list of grammars."""
    try:
        if params.json_object:
            return schema_grammar({"type": "object"})
        if params.json is not None:
            return schema_grammar(json.loads(params.json) if isinstance(params.json, str) else params.json)
        if params.regex is not None:
            return {"lark_grammar": f"start: /{llguidance.regex_to_lark(params.regex, '')}/"}
        if params.choice is not None:
            if not params.choice:
                raise ValueError("choice is empty")
            return {"lark_grammar": "start: " + " | ".join(map(json.dumps, params.choice))}
        return {"lark_grammar": any_to_lark(params.grammar or "")}
    except Exception as error:  # the GBNF reader raises bare Exceptions
        raise InvalidRequestError(f"The structured output cannot be read: {error}.", "structured_outputs") from None


def schema_grammar(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise InvalidRequestError("A JSON schema must be an object.", "structured_outputs")
    return {"json_schema": {**schema, "x-guidance": _JSON_OPTIONS}}
