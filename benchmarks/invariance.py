"""What --batch-invariant costs, and how many different replies one greedy request gets under a changing load.

python benchmarks/invariance.py [--model Qwen3-8B] [--users 1 16 128] [--runs 1000] [--load-format dummy]
"""

import argparse
import random
import statistics
import time

from tokenloom import LLM, SamplingParams
from tokenloom.bench.workloads import random_prompts

_COPIES_A_BATCH = 25


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def seconds(llm: LLM, requests: int, input_len: int, output_len: int, repeats: int) -> float:
    prompts, times = random_prompts(requests, input_len, llm.session.engine.info.vocab_size), []
    for tokens in (min(output_len, 8), *[output_len] * repeats):  # the first is not counted
        llm.reset_prefix_cache()
        start = time.perf_counter()
        llm.generate(prompts, greedy(tokens), use_tqdm=False)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def different_replies(llm: LLM, work: argparse.Namespace) -> int:
    """The request's copies stand at random places among others of random lengths, with a warm cache or a cold one."""
    draw, replies = random.Random(0), set()
    request, *others = random_prompts(max(work.users) + 1, work.input_len, llm.session.engine.info.vocab_size)
    for first in range(0, work.runs, _COPIES_A_BATCH):
        batch = [(request, work.output_len)] * min(_COPIES_A_BATCH, work.runs - first)
        batch += [(other, draw.randint(1, work.output_len)) for other in others[: draw.randrange(len(others))]]
        draw.shuffle(batch)
        if draw.random() < 0.5:
            llm.reset_prefix_cache()
        results = llm.generate([prompt for prompt, _ in batch], [greedy(tokens) for _, tokens in batch], use_tqdm=False)
        own = [result for result, (prompt, _) in zip(results, batch, strict=True) if prompt is request]
        replies |= {tuple(result.outputs[0].token_ids) for result in own}
    return len(replies)


def measure(work: argparse.Namespace, batch_invariant: bool) -> tuple[dict[str, float], int]:
    shapes = [(users, work.input_len, work.output_len) for users in work.users] + [(1, work.prefill_len, 1)]
    settings = {"load_format": work.load_format, "dtype": work.dtype, "skip_tokenizer_init": True}
    with LLM(work.model, batch_invariant=batch_invariant, **settings) as llm:
        times = {" x ".join(map(str, shape)): seconds(llm, *shape, work.repeats) for shape in shapes}
        return times, different_replies(llm, work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"model": "Qwen3-8B", "load-format": "dummy", "dtype": "auto"}.items():
        parser.add_argument(f"--{flag}", default=default)
    for flag, count in {"input-len": 128, "output-len": 256, "prefill-len": 8192, "runs": 1000, "repeats": 3}.items():
        parser.add_argument(f"--{flag}", type=int, default=count)
    parser.add_argument("--users", type=int, nargs="+", default=[1, 16, 128])
    arguments = parser.parse_args()
    (plain, plain_replies), (invariant, invariant_replies) = (measure(arguments, mode) for mode in (False, True))
    print(f"{'requests x in x out':24}{'off':>10}{'on':>10}")
    for shape, off in plain.items():
        print(f"{shape:24}{off:9.3f}s{invariant[shape]:9.3f}s{invariant[shape] / off - 1:+8.0%}")
    print(f"{f'replies in {arguments.runs} runs':24}{plain_replies:10}{invariant_replies:10}")
