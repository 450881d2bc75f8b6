"""A model folder that needs no download: a byte-level tokeniser, a chat template and a tiny config."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCAB_SIZE = 512
BOS, END_OF_TEXT, END_OF_TURN = 0, 1, 2
SPECIAL = ["<s>", "<|endoftext|>", "<|im_end|>", "<|im_start|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_CORPUS = 'the weather in Paris is sunny and the answer is here {"name": "arguments": "city"} user assistant system\n'

# ChatML, with Hermes-style tools and <think> blocks.
TEMPLATE = """\
{{ bos_token }}
{%- if tools %}{{ '<|im_start|>tools\\n' + (tools | tojson) + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' }}
{%- if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}
{%- if message.content or not loop.first %}{{ '\\n' }}{% endif %}
{{- '<tool_call>\\n' + ({'name': call.function.name, 'arguments': call.function.arguments} | tojson) }}
{{- '\\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\\n' + ('<think>\\n' if open_thinking else '') }}
{%- endif %}"""


def write_toy_model(folder: Path, template: str | None = TEMPLATE, tags=TAGS, special=()) -> Path:
    """The tokeniser adds a BOS, as the template does. Most characters outside ASCII take a token a byte."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    tokenizer.add_special_tokens(list(special))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "eos_token_id": END_OF_TURN,
    }
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [END_OF_TURN, END_OF_TEXT]},
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": template},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
