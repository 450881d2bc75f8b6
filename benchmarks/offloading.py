"""What the cache's tier in host memory gains and costs, on Qwen3-8B's shape with dummy weights. It needs a GPU.

python -m benchmarks.offloading [MODEL [TOKENS]]
"""

import itertools
import statistics
import sys
import time

from tokenloom import LLM, SamplingParams

REPEATS = 3
_salts = map(str, itertools.count())


def seconds(llm: LLM, length: int, salts: list[str], new_tokens: int) -> float:
    token_ids = [token % 100 for token in range(length)]
    prompts = [{"prompt_token_ids": token_ids, "cache_salt": salt} for salt in salts]
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=new_tokens, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - start


def without_hits(engines: list[LLM], context: int) -> list[float]:
    """Once the pools are full, so that every new page evicts one. The engines take turns, as a card slows with heat."""
    runs = [
        [seconds(llm, context // 50, list(itertools.islice(_salts, 32)), 128) for llm in engines]
        for _ in range(2 + REPEATS)
    ]
    return [statistics.median(own) for own in zip(*runs[2:], strict=True)]


def main(model: str = "Qwen3-8B", tokens: str = "50000") -> None:
    context = int(tokens)
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "num_gpu_blocks_override": context // 16 + 64}
    settings |= {"hf_overrides": {"max_position_embeddings": 2 * context}, "max_model_len": context + 16}
    with LLM(model, kv_offloading_size=context / 2000, **settings) as llm:
        with LLM(model, **settings) as without_tier:
            plain, with_tier = without_hits([without_tier, llm], context)
        computed, reloaded = [], []
        for _ in range(REPEATS):
            first, second = [next(_salts)], [next(_salts)]
            computed.append(seconds(llm, context, first, 1))
            seconds(llm, context, second, 1)
            reloaded.append(seconds(llm, context, first, 1))
        share = llm.session.engine.stats.host_cached_tokens / REPEATS / context
    slow, fast = map(statistics.median, (computed, reloaded))
    print(f"{context} tokens: {slow:.3f} s computed, {fast:.3f} s with {share:.0%} from the host, {slow / fast:.1f}x")
    print(f"no hits: {plain:.3f} s without the tier, {with_tier:.3f} s with it, {with_tier / plain - 1:+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
