import json
import random

import pytest

from tests.text.samples import CALLS, SAMPLES, TOOLS
from tokenloom.text.conversation import Tool
from tokenloom.text.formats import TOOL_FORMATS, detect_formats
from tokenloom.text.parser import HELD_ARGUMENTS, ReplyParser, ReplySyntax
from tokenloom.text.scanner import Scanner


def parse(name, chunks, tools=TOOLS, cut=False, stream=False, **syntax):
    """The pieces, with neighbours of one kind joined."""
    parser = ReplyParser(ReplySyntax(detect_formats("</think>", (), name, None), tools=tools, **syntax), stream)
    pieces = [span[:2] for chunk in chunks for span in parser.feed(chunk)]
    pieces += [span[:2] for span in parser.feed("", end=True, cut=cut)]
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
def test_a_long_string_argument_streams_before_it_ends_and_fails_the_reply_if_it_then_breaks(name, text):
    parser = ReplyParser(ReplySyntax(detect_formats("", (), name, None), tools=TOOLS), stream=True)
    spans = parser.feed(text[: text.index("rich")]) + parser.feed("x" * HELD_ARGUMENTS)
    assert "".join(span.text for span in spans if span.kind == "arguments") == '{"city": "Zü' + "x" * HELD_ARGUMENTS
    assert not parser.feed("", end=True) and "malformed" in parser.error


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_every_chunking_of_a_damaged_reply_gives_the_same_result(name, text):
    rng = random.Random(text)
    scraps = ["<think>", "</think>", "\n", " ", "Hi. ", '"', "\\", "{", "}", "<", "]", ",", "`"]
    for _ in range(80):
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
    syntax, header = TOOL_FORMATS[name][0], " to=weather<|message|>" if name == "muse_glimmer" else ""
    scraps = [" ", "\n", "\t", '"', "\\", "{", "}", "]", "é", "😀", "42", "null", "</tool_call>", "</parameter>.", "`"]
    for _ in range(100):
        call = ("weather", {"city": "".join(rng.choices(scraps, k=rng.randint(0, 8))), "days": 1})
        assert calls_in(parse(name, random_chunks(rng, header + syntax.write([call])))) == [call]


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
        ({"type": "integer"}, '"5"', 5),
        ({"type": "array"}, r'"[\"a\"]"', ["a"]),
        ({"type": ["string", "integer"]}, '"5"', '"5"'),
        ({"type": "array"}, repr(["\x1b[0m", "\U000e0001"]), ["\x1b[0m", "\U000e0001"]),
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


@pytest.mark.parametrize(
    ("ending", "answer"),
    [
        ("<|end|>Yes.", "Yes."),
        ("<|end|><|start|>assistant<|channel|>finalYes.", "Yes."),
        ("<|channel|>final<|message|>Yes.", "Yes."),
        ("<|end|><|start|>assistant<|channel|>commentary to=now <|constrain|>json{}", " to=now json{}"),
        ("<|end|><|start|>assistant<|channel|>final ", None),
    ],
)
def test_nothing_vanishes_when_a_harmony_message_lacks_a_tag(ending, answer):
    pieces = both_ways("openai", "<|channel|>analysis<|message|>Hm." + ending)
    assert pieces == [("reasoning", "Hm."), *([("text", answer)] if answer else [])]


@pytest.mark.parametrize(("reasoning", "start"), [("open", "</think>\n\n"), ("over", "\n"), ("over", "")])
def test_an_answer_keeps_its_indentation_but_not_the_line_breaks_after_the_reasoning(reasoning, start):
    assert both_ways("hermes", start + "    return x", reasoning=reasoning) == [("text", "    return x")]


def test_a_python_style_call_has_pythons_escapes():
    text = r'[weather(city="\x1b[0m \U0001F600 \xyz")]'
    assert calls_in(both_ways("pythonic", text)) == [("weather", {"city": "\x1b[0m \U0001f600 \\xyz"})]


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
        ("<|tool_call>call:", "gemma4"),
        ("<minimax:tool_call>", "minimax_m2"),
        ("｜DSML｜", "deepseek_v4"),
        ("[func_name1(params_name1=params_value1)]", "pythonic"),
        ("<|header_start|>ipython", "pythonic"),
        ("｜DSML｜ function_calls>", "deepseek_v32"),
        ("<|open|> <|sep|> argument", "kimi_k3"),
        ("<atem:function_calls> <atem:invoke", "muse_glimmer"),
        ("<function_calls>", "olmo3"),
        ("no tools here", "hermes"),
    ],
)
def test_the_format_is_detected_from_the_template(template, name):
    assert set(detect_formats(template, (), None, None).calls) == set(TOOL_FORMATS[name])


@pytest.mark.parametrize(
    ("name", "text"), [sample for sample in SAMPLES if sample[1][0] in "<[" and sample[0] != "openai"]
)
def test_calls_inside_reasoning_count_only_if_the_reply_ends_with_them(name, text):
    pieces = both_ways(name, f"I should look.\n{text}\n", reasoning="open")
    assert (pieces[0], calls_in(pieces)) == (("reasoning", "I should look."), CALLS)
    quoted = f"I could write {text}"
    assert both_ways(name, quoted, reasoning="open", cut=True) == [("reasoning", quoted)]
    assert both_ways(name, f"{quoted} but no.", reasoning="open") == [("reasoning", f"{quoted} but no.")]
    assert both_ways(name, f"{quoted}</think>No.", reasoning="open") == [("reasoning", quoted), ("text", "No.")]
    assert calls_in(both_ways(name, f"{quoted[:-30]}</think>{text}", reasoning="open")) == CALLS


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_a_tool_that_was_not_offered_is_not_called(name, text):
    pieces = both_ways(name, text.replace("weather", "browse"), tools=TOOLS[:1])
    assert not calls_in(pieces) and "Zürich" in "".join(text for _, text in pieces)


_KIMI = "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>"
_NOW = [("call", "now"), ("arguments", "{}")]
_ROME = [("call", "weather"), ("arguments", '{"city": "Rome"}')]


@pytest.mark.parametrize(
    ("name", "text", "pieces"),
    [
        ("kimi_k2", _KIMI.format(""), []),
        ("kimi_k2", _KIMI.format("<|tool_call_begin|> now:0 <|tool_call_argument_begin|>{}<|tool_call_end|>"), _NOW),
        ("kimi_k2", _KIMI.format("So:<|tool_call_begin|>now<|tool_call_argument_begin|>{}"), [("text", "So:"), *_NOW]),
        ("kimi_k2", "<|tool_call_begin|>functions.now:0<|tool_call_end|>", _NOW),
        ("mistral", "[TOOL_CALLS][]", []),
        ("mistral", '[TOOL_CALLS]weather{"city": "Rome"}', _ROME),
        ("hermes", '<tool_call>{"name": "functions.Weather", "args": {"city": "Rome"}}}</tool_call>', _ROME),
        ("hermes", '<tool_call>{"name": "weather", "city": "Rome"}</tool_call></tool_call>', _ROME),
        ("hermes", '<tool_call>\n```json\n{"name": "now"}\n```\n</tool_call>', _NOW),
        ("hermes", '<tool_call>{"name": "now"}\n{"name": "now"}</tool_call>', _NOW * 2),
        ("qwen3_coder", '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>', _ROME),
        ("qwen3_coder", '<function="weather">\n<parameter="city">Rome</parameter>\n</tool_call>', _ROME),
        ("glm45", '<tool_call>weather\n{"city": "Rome"}\n</tool_call>', _ROME),
        ("glm45", "<tool_call>weather<arg_key>city</arg_key><arg_value>Rome</tool_call>", _ROME),
    ],
)
def test_the_usual_slips_in_markup_are_mended(name, text, pieces):
    assert both_ways(name, text) == pieces


def test_a_prefill_is_not_repeated_but_a_call_that_it_opened_comes_whole():
    assert both_ways("hermes", " sunny.", reasoning="over", prefill="It is") == [("text", " sunny.")]
    prefill = '<tool_call>{"name": "now"}</tool_call>Then: <tool_call>{"name": "weather", "arguments": {"ci'
    assert both_ways("hermes", 'ty": "Rome"}}</tool_call>', reasoning="over", prefill=prefill) == _ROME


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "kimi_k2"])
@pytest.mark.parametrize("reasoning", ["possible", "open"])
def test_ten_times_the_text_takes_ten_times_the_reading(name, reasoning, monkeypatch):
    """Counted in characters that the scanner takes in, or goes back over."""
    syntax, work = TOOL_FORMATS[name][0], [0]
    call = syntax.write([("weather", {"city": "@"})])
    opening = call[: call.index("@")]
    rewind = Scanner.rewind

    def counted(scanner, offset):
        work[0] += 1 + scanner.offset - offset
        rewind(scanner, offset)

    def cost(text):
        work[0] = 0
        parse(name, [text[start : start + 5] for start in range(0, len(text), 5)], reasoning=reasoning)
        return work[0]

    monkeypatch.setattr(Scanner, "rewind", counted)
    for start, unit in [("", " "), (call, " "), ("", call), ("", opening), (opening, syntax.call_close)]:
        assert cost(start + unit * 200 + ".") <= 12 * cost(start + unit * 20 + "."), (start, unit)
