"""Two calls in each format, laid out as the model families' published templates lay them out."""

from tokenloom.text.conversation import Tool

_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [Tool("weather", "The forecast.", _SCHEMA), Tool("now")]
CALLS = [("weather", {"city": "Zürich", "days": 2}), ("now", {})]

_ARGUMENTS = '{"city": "Zürich", "days": 2}'
_LIST = f'[{{"name": "weather", "arguments": {_ARGUMENTS}}}, {{"name": "now", "arguments": {{}}}}]'
_XML = "<function=weather>\n<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
_GLM = (
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Zürich</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>"
)
_LLAMA = f'{{"name": "weather", "parameters": {_ARGUMENTS}}}; {{"name": "now", "parameters": {{}}}}'

SAMPLES = [
    (
        "hermes",
        f'<tool_call>\n{{"name": "weather", "arguments": {_ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    ("qwen3_coder", f"<tool_call>\n{_XML}\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>"),
    ("llama3_json", _LLAMA),
    ("llama3_json", "<|python_tag|>" + _LLAMA),
    ("mistral", "[TOOL_CALLS]" + _LIST),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{_ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}"),
    ("mistral", f"[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{_ARGUMENTS}[TOOL_CALLS]now[CALL_ID]f5G6h7I8j[ARGS]{{}}"),
    ("granite", "<|tool_call|>" + _LIST),
    ("granite", "<tool_call>" + _LIST),
    ("glm45", _GLM),
    ("glm45", _GLM.replace("\n", "")),
    (
        "deepseek_v3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{_ARGUMENTS}\n```"
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_ARGUMENTS}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "kimi_k2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
        f"{_ARGUMENTS}<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{{}}"
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "gemma4",
        '<|tool_call>call:weather{city:<|"|>Zürich<|"|>,days:2}<tool_call|><|tool_call>call:now{}<tool_call|>',
    ),
    (
        "minimax_m2",
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Zürich</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    (
        "deepseek_v4",
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">Zürich</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
    ),
    ("pythonic", '<|python_start|>[weather(city="Zürich", days=2), now()]<|python_end|>'),
    (
        "openai",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_ARGUMENTS}<|call|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
    ),
]
