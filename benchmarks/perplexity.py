"""What each way of quantising does to a checkpoint's perplexity: python perplexity.py MODEL [TEXT_FILE]

The text is by default the language reference that comes with Python, in 8 windows of 512 tokens. It runs on the
CPU, where activations are rounded only on request.
"""

import math
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from tokenloom import LLM, SamplingParams

WINDOWS, LENGTH = 8, 512
W8A8 = {"kernels": {"scaled_linear": "torch"}}
VARIANTS = {
    "not quantised": {},
    "fp8 weights": {"quantization": "fp8"},
    "fp8 weights and activations": {"quantization": "fp8"} | W8A8,
    "int8 weights": {"quantization": "int8"},
    "int8 weights and activations": {"quantization": "int8"} | W8A8,
    "int4 weights": {"quantization": "int4"},
    "fp8 cache": {"kv_cache_dtype": "fp8"},
}


def main(model: str, file: str | None = None) -> None:
    text = Path(file).read_text() if file else "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(model).encode(text, add_special_tokens=False, verbose=False)
    if len(tokens) < WINDOWS * LENGTH:
        sys.exit(f"The text has {len(tokens)} tokens, and {WINDOWS * LENGTH} are needed.")
    windows = [tokens[window * len(tokens) // WINDOWS :][:LENGTH] for window in range(WINDOWS)]
    for name, settings in VARIANTS.items():
        with LLM(model, device="cpu", max_model_len=LENGTH + 1, skip_tokenizer_init=True, **settings) as llm:
            prompts = [{"prompt_token_ids": window} for window in windows]
            results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
        logprobs = [
            entry[token].logprob
            for result in results
            for token, entry in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
        ]
        print(f"{name:30} {math.exp(-statistics.mean(logprobs)):.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
