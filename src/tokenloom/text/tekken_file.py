"""Reads Mistral's `tekken.json`: byte-level BPE ranks, the pattern that splits text, and the special tokens.

Checkpoints that have only this file have no chat template either, so the layout of each version is stated here.
"""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from tokenloom.loading import hub
from tokenloom.text.byte_level import byte_level_characters, ranked_bpe

TEKKEN_FILE = "tekken.json"

# The first ids, in files that do not list their special tokens.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def read_tekken(path: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokeniser, and what tokenizer_config.json would say about it."""
    data = hub.read_json(path)
    try:
        config = data["config"]
        listed = {entry["rank"]: entry["token_str"] for entry in data.get("special_tokens") or ()}
        named = listed or dict(enumerate(_EARLY_SPECIAL_TOKENS))
        special = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(config["default_num_special_tokens"])]
        characters = byte_level_characters()
        ranks = {
            base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(characters): entry["rank"] + len(special)
            for entry in data["vocab"][: config["default_vocab_size"] - len(special)]
        }
        tokenizer = ranked_bpe(ranks, config["pattern"], special)
        version = int(config["version"].removeprefix("v"))
    except KeyError as error:
        raise ValueError(f"{path.name} lacks the field {error}") from None
    tokenizer.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in special])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", special.index("<s>"))]
    )
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tokenizer, names | {"chat_template": _chat_template(version, has_reasoning="[THINK]" in special)}


def _chat_template(version: int, has_reasoning: bool) -> str:
    tools = "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    # Before version 13 the tools stand at the last question, and from then on at the first.
    question = "first" if version >= 13 else "last"
    if version >= 7:
        system = "{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]{% endif %}"
        result = "{{ m.content }}" if version >= 13 else "{{ m.tool_call_id }}[TOOL_CONTENT]{{ m.content }}"
    else:
        # It has no system turn. Refusing two user turns in a row gets the system prompt joined to the question.
        system = "{{ raise_exception('Two user turns.') if loop.previtem and m.role == loop.previtem.role == 'user' }}"
        result = "{{ {'content': m.content, 'call_id': m.tool_call_id} | tojson }}"
    if version >= 11:
        call_id = "" if version >= 13 else "[CALL_ID]{{ c.id }}"
        calls = (
            "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}"
            + call_id
            + "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
        )
    else:
        calls = (
            "[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}"
            "{{ '' if loop.last else ', ' }}{% endfor %}]"
        )
    reasoning = "{% if m.reasoning %}[THINK]{{ m.reasoning }}[/THINK]{% endif %}" if has_reasoning else ""
    return (
        "{% set asked = namespace(first=-1, last=-1) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set asked.last = loop.index %}{% if asked.first < 0 %}{% set asked.first = loop.index %}{% endif %}"
        "{% endif %}{% endfor %}<s>{% for m in messages %}"
        + system
        + "{% if m.role == 'user' %}{% if loop.index == asked."
        + question
        + " %}"
        + tools
        + "{% endif %}[INST]{{ m.content }}[/INST]{% elif m.role == 'assistant' %}"
        + reasoning
        + "{{ m.content }}{% if m.tool_calls %}"
        + calls
        + "{% endif %}</s>{% elif m.role == 'tool' %}[TOOL_RESULTS]"
        + result
        + "[/TOOL_RESULTS]{% endif %}{% endfor %}"
    )
