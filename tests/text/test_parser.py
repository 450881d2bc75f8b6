import json
import random

import pytest

from tests.text.samples import CALLS, SAMPLES, TOOLS
from tokenloom.text.conversation import Tool
from tokenloom.text.formats import TOOL_FORMATS, detect_formats
from tokenloom.text.parser import ReplyParser, ReplySyntax


def parse(name, chunks, tools=TOOLS, cut=False, **syntax):
    """The pieces, with neighbours of one kind joined."""
    parser = ReplyParser(ReplySyntax(detect_formats("</think>", (), name, None), tools=tools, **syntax))
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.feed("", end=True, cut=cut)
    joined = []
    for kind, text in pieces:
        if joined and joined[-1][0] == kind != "call":
            text = joined.pop()[1] + text
        joined.append((kind, text))
    return joined


def both_ways(name, text, **options):
    whole = parse(name, [text], **options)
    assert parse(name, text, **options) == whole
    return whole


def calls_in(pieces):
    return [(name, json.loads(pieces[index + 1][1])) for index, (kind, name) in enumerate(pieces) if kind == "call"]


def random_chunks(rng, text):
    cuts = sorted(rng.randint(0, len(text)) for _ in range(rng.randint(1, 30)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_two_calls_are_read_whole_and_character_by_character(name, text):
    pieces = both_ways(name, text)
    assert [kind for kind, _ in pieces] == ["call", "arguments"] * 2
    assert calls_in(pieces) == CALLS
    assert pieces[-1] == ("arguments", "{}")


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_a_string_argument_streams_before_it_ends(name, text):
    parser = ReplyParser(ReplySyntax(detect_formats("", (), name, None), tools=TOOLS))
    pieces = parser.feed(text[: text.index("rich")])
    assert "".join(text for kind, text in pieces if kind == "arguments") == '{"city": "Zü'


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_every_chunking_of_a_damaged_reply_gives_the_same_result(name, text):
    rng = random.Random(text)
    scraps = ["<think>", "</think>", "\n", " ", "Hi. ", '"', "\\", "{", "}", "<", "]", ",", "`"]
    for _ in range(150):
        damaged = rng.choice(["", "<think>\nHm.\n</think>\n\n", "Sure.\n"]) + text + rng.choice(["", "\nDone. "])
        for _ in range(rng.randint(0, 3)):
            at, start = rng.randrange(len(damaged) + 1), rng.randrange(len(text))
            insert = rng.choice([*scraps, "", text[start : start + rng.randint(1, 40)]])
            damaged = damaged[:at] + insert + damaged[at + rng.choice([0, 0, 1, 5, 1000]) :]
        options = {"cut": rng.random() < 0.3, "reasoning": rng.choice(["possible", "possible", "open", "over"])}
        assert parse(name, random_chunks(rng, damaged), **options) == both_ways(name, damaged, **options), damaged


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_any_string_survives_being_written_and_read(name):
    rng = random.Random(name)
    syntax = TOOL_FORMATS[name][0]
    scraps = [" ", "\n", "\t", '"', "\\", "{", "}", "]", "é", "😀", "42", "null", "</tool_call>", "</parameter>.", "`"]
    for _ in range(100):
        call = ("weather", {"city": "".join(rng.choices(scraps, k=rng.randint(0, 8))), "days": 1})
        assert calls_in(parse(name, random_chunks(rng, syntax.write([call])))) == [call]


def test_an_xml_string_keeps_its_leading_spaces_and_final_newline():
    text = "<tool_call>\n<function=weather>\n<parameter=city>\n  x = 1\n\n</parameter>\n</function>\n</tool_call>"
    assert calls_in(both_ways("qwen3_coder", text)) == [("weather", {"city": "  x = 1\n"})]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_an_unquoted_value_takes_the_type_of_its_schema(schema, written, value):
    tool = Tool("f", parameters={"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}})
    text = f"<tool_call>f<arg_key>x</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert calls_in(both_ways("glm45", text, tools=[tool])) == [("f", {"x": value})]


def test_the_closing_tag_inside_a_json_string_does_not_end_the_call():
    text = '<tool_call>{"name": "weather", "arguments": {"city": "a</tool_call>b"}}</tool_call>'
    assert both_ways("hermes", text) == [("call", "weather"), ("arguments", '{"city": "a</tool_call>b"}')]


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "now"}', {}),
        ('{"name": "now", "arguments": null}', {}),
        ('{"arguments": {"name": 1}, "name": "now"}', {"name": 1}),
        ('{"name": "now", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"name": "now", "arguments": {"a": 1}, "id": "x"}', {"a": 1}),
        ('{"name": "now", "arguments": {"a": 1}', {"a": 1}),
    ],
)
def test_the_usual_liberties_in_a_call_object_are_understood(body, arguments):
    assert both_ways("hermes", f"<tool_call>\n{body}\n</tool_call>") == [
        ("call", "now"),
        ("arguments", json.dumps(arguments)),
    ]


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_arguments_that_are_cut_off_are_not_made_to_look_whole(name, text):
    pieces = both_ways(name, text[: text.index("rich")], cut=True)
    assert pieces == [("call", "weather"), ("arguments", '{"city": "Zü')]


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm45", "granite", "llama3_json"])
@pytest.mark.parametrize(
    "text", [" Use the <tool_call> tag, like so.\n", '{"name": "Ada", "parameters": {}}', "1 < 2 <tool_", "a <think> b"]
)
def test_text_that_only_resembles_markup_is_kept_exactly(name, text):
    assert both_ways(name, text) == [("text", text)]


def test_without_tools_a_call_is_text():
    assert both_ways("hermes", SAMPLES[0][1], tools=[]) == [("text", SAMPLES[0][1])]


def test_reasoning_text_and_calls_come_apart():
    text = '<think>\nUse <tool_call>?\n</think>\n\nOne moment.\n<tool_call>\n{"name": "now"}\n</tool_call>\nDone.'
    assert both_ways("hermes", text) == [
        ("reasoning", "Use <tool_call>?"),
        ("text", "One moment."),
        ("call", "now"),
        ("arguments", "{}"),
        ("text", "Done."),
    ]


def test_reasoning_may_have_been_opened_by_the_prompt():
    assert both_ways("hermes", "Hm.\n</think>\n\nYes.", reasoning="open") == [("reasoning", "Hm."), ("text", "Yes.")]


def test_harmony_channels_become_reasoning_and_text():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    assert both_ways("openai", text) == [("reasoning", "Hm."), ("text", "Yes.")]


def test_a_second_call_is_dropped_where_only_one_is_allowed():
    assert calls_in(both_ways("hermes", SAMPLES[0][1], parallel_calls=False)) == CALLS[:1]


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("<tool_call>", "hermes"),
        ("<tool_call> <function= <parameter=", "qwen3_coder"),
        ("<tool_call> <arg_key>", "glm45"),
        ("<|start_header_id|>ipython<|end_header_id|>", "llama3_json"),
        ("[TOOL_CALLS]", "mistral"),
        ("<|tool_call|>", "granite"),
        ("<｜tool▁sep｜>", "deepseek_v3"),
        ("<|tool_calls_section_begin|>", "kimi_k2"),
        ("<|channel|>final", "openai"),
        ("no tools here", "hermes"),
    ],
)
def test_the_format_is_detected_from_the_template(template, name):
    assert set(detect_formats(template, (), None, None).calls) == set(TOOL_FORMATS[name])
