import json
import logging

import pytest
from transformers import PreTrainedTokenizerFast

from tests.text.samples import CALLS, TOOLS
from tests.text.test_constraints import Model
from tests.text.toy_model import write_toy_model

_ARGUMENTS = '{"city": "Zürich", "days": 2}'
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def write_model(folder, calls):
    fields = {
        "thinking": {"open": "<ponder>", "close": "</ponder>"},
        "tool_calls": {"repeats": True, **calls},
        "content": {"close": "<|im_end|>"},
    }
    file = write_toy_model(folder, "{% for m in messages %}{{ m.content }}{% endfor %}@") / "tokenizer_config.json"
    declared = {"response_template": {"start_anchor": "@", "defaults": {"role": "assistant"}, "fields": fields}}
    file.write_text(json.dumps(json.loads(file.read_text()) | declared))
    return folder


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (
            {"open": "<act>", "close": "</act>", "content": "json", "transform": {"function": "{content}"}},
            f'<act>{{"name": "weather", "arguments": {_ARGUMENTS}}}</act>',
        ),
        (
            {"open_pattern": r"\s*<\|do\|>(?P<name>\w+):", "close": "<|done|>", "content": "json", "transform": _NAMED},
            f"<|do|>weather:{_ARGUMENTS}<|done|>",
        ),
        (
            {
                "open_pattern": r"<use>\s*<tool=(?P<name>[^>\n]+)>",
                "close_pattern": r"</tool>\s*</use>",
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r"<with=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</with>",
                    "value_parser": {"name": "json", "args": {"allow_non_json": True}},
                },
                "transform": _NAMED,
            },
            "<use>\n<tool=weather><with=city>\nZürich\n</with><with=days>\n2\n</with></tool>\n</use>",
        ),
    ],
    ids=["object", "name and JSON", "tags"],
)
def test_a_declared_format_is_read_as_transformers_reads_it_and_can_be_enforced(tmp_path, calls, text):
    folder, text = write_model(tmp_path, calls), "<ponder>Hm.</ponder>" + text
    expected = PreTrainedTokenizerFast.from_pretrained(folder).parse_response(text, prefix="@")
    assert [(call["function"]["name"], call["function"]["arguments"]) for call in expected["tool_calls"]] == CALLS[:1]
    model = Model(folder)
    for tool_choice in ("auto", "required"):
        reply = model.say(text, tools=TOOLS, tool_choice=tool_choice)
        assert [(call.name, json.loads(call.text)) for call in reply.calls] == CALLS[:1]
        assert (reply.joined("reasoning"), reply.joined("text")) == (expected["thinking"], "")


def test_a_pattern_that_cannot_be_followed_gets_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenloom"), "propagate", True)
    Model(write_model(tmp_path, {"open_pattern": "<(a|b)+>", "close": "</>", "content": "json"})).prepare(tools=TOOLS)
    assert "response_template cannot be followed" in caplog.text
