"""Decoding behind pictures, against decoding behind as much text with no tower: python benchmarks/pictures.py MODEL

The weights are random, so only the model's JSON files are read. It fails if pictures cost decoding more than 2%.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Sequence
from itertools import pairwise

from PIL import Image

from tokenloom import LLM, SamplingParams
from tokenloom.media.processor import settings_of
from tokenloom.session.pictures import PicturePrompt
from tokenloom.session.session import Prompt, Request

BATCHES = (1, 32)
TEXT_IDS = range(100, 250)


def arrivals(llm: LLM, prompts: Sequence[Prompt], tokens: int) -> list[list[float]]:
    """For each prompt, the seconds after which its tokens came."""
    times: list[list[float]] = [[] for _ in prompts]
    began, params = time.perf_counter(), SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    replies = llm.session.prepare(Request(prompts, params))
    llm.session.run([replies], lambda reply, delta: times[reply.index].append(time.perf_counter() - began))
    return times


def step_ms(llm: LLM, prompts: Sequence[Prompt], steps: int) -> float:
    """The median of the steps in which all decode."""
    times = arrivals(llm, prompts, steps)
    start = max(own[0] for own in times)
    together = [arrival for arrival in min(times, key=max) if arrival > start]
    return statistics.median(after - before for before, after in pairwise(together)) * 1e3


def main(model: str, steps: int) -> int:
    draw = random.Random(0)
    settings = {"load_format": "dummy", "max_model_len": 4096 + steps, "max_num_seqs": max(BATCHES)}
    with LLM(model, **settings) as llm:
        if (info := llm.session.engine.info.pictures) is None:
            sys.exit(f"{model} takes no pictures: {llm.session.engine.info.no_pictures}.")
        prompts: list[Prompt] = [
            PicturePrompt(
                [settings_of(info).placeholder_id, *draw.choices(TEXT_IDS, k=32)],
                [Image.frombytes("RGB", (1280, 720), draw.randbytes(1280 * 720 * 3))],
            )
            for _ in range(max(BATCHES))
        ]
        length = len(llm.session.encode(prompts[0]).token_ids)
        [_, [first_token]] = (arrivals(llm, [prompt], 1)[0] for prompt in prompts[:2])
        print(f"A new picture of 1280 x 720, {length} tokens: {first_token * 1e3:.0f} ms to the first token")
        seeing = [step_ms(llm, prompts[:batch], steps) for batch in BATCHES]
    with LLM(model, language_model_only=True, **settings) as llm:
        prompts = [draw.choices(TEXT_IDS, k=length) for _ in prompts]
        reading = [step_ms(llm, prompts[:batch], steps) for batch in BATCHES]
    for batch, pictures, text in zip(BATCHES, seeing, reading, strict=True):
        print(f"batch {batch}: {pictures:.3f} ms a step, and {text:.3f} on text: {pictures / text - 1:+.1%}")
    return int(any(pictures > 1.02 * text for pictures, text in zip(seeing, reading, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=512)
    sys.exit(main(**vars(parser.parse_args())))
