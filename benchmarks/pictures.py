"""Decoding behind pictures, against decoding behind as much text with no tower: python benchmarks/pictures.py MODEL

The weights are random, so only the model's JSON files are read. It fails if pictures cost decoding more than 2%.
"""

import argparse
import random
import statistics
import sys
import time

from PIL import Image

from tokenloom import LLM, SamplingParams
from tokenloom.inputs import PromptInput
from tokenloom.media.processor import settings_of

BATCHES = (1, 32)
REPEATS = 5
TEXT_IDS = range(100, 250)


def seconds(llm: LLM, prompts: list[PromptInput], tokens: int) -> float:
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - began


def step_ms(llm: LLM, prompts: list[PromptInput], steps: int) -> float:
    """The difference of two lengths of reply leaves out all that is spent on the prompts."""
    seconds(llm, prompts, 8)
    spent = [seconds(llm, prompts, 8 + steps) - seconds(llm, prompts, 8) for _ in range(REPEATS)]
    return statistics.median(spent) / steps * 1e3


def main(model: str, steps: int) -> int:
    draw = random.Random(0)
    settings = {"load_format": "dummy", "max_model_len": 4096 + steps, "max_num_seqs": max(BATCHES)}
    with LLM(model, **settings) as llm:
        if (info := llm.session.engine.info.pictures) is None:
            sys.exit(f"{model} takes no pictures: {llm.session.engine.info.no_pictures}.")
        prompts: list[PromptInput] = [
            {
                "prompt_token_ids": [settings_of(info).placeholder_id, *draw.choices(TEXT_IDS, k=32)],
                "multi_modal_data": {"image": Image.frombytes("RGB", (1280, 720), draw.randbytes(1280 * 720 * 3))},
            }
            for _ in range(max(BATCHES))
        ]
        [first] = llm.generate(prompts[:1], SamplingParams(max_tokens=1), use_tqdm=False)
        length, first_token = len(first.prompt_token_ids), seconds(llm, prompts[1:2], 1)
        print(f"A new picture of 1280 x 720, {length} tokens: {first_token * 1e3:.0f} ms to the first token")
        seeing = [step_ms(llm, prompts[:batch], steps) for batch in BATCHES]
    with LLM(model, language_model_only=True, **settings) as llm:
        prompts = [{"prompt_token_ids": draw.choices(TEXT_IDS, k=length)} for _ in prompts]
        reading = [step_ms(llm, prompts[:batch], steps) for batch in BATCHES]
    for batch, pictures, text in zip(BATCHES, seeing, reading, strict=True):
        print(f"batch {batch}: {pictures:.3f} ms a step, and {text:.3f} on text: {pictures / text - 1:+.1%}")
    return int(any(pictures > 1.02 * text for pictures, text in zip(seeing, reading, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=512)
    sys.exit(main(**vars(parser.parse_args())))
