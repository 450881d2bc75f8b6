"""The property: a request's tokens and logprobs have the same bits however it is run."""

import random

from tests.oracle import TINY, load
from tokenloom import SamplingParams
from tokenloom.core.options import engine_options
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model
from tokenloom.runner.kv_layout import KVLayout

SAMPLING = [
    {"temperature": 0},
    {"temperature": 1.3, "top_p": 0.9},
    {"temperature": 0, "repetition_penalty": 1.2, "frequency_penalty": 0.1},
    {"temperature": 0.8, "top_k": 5, "min_p": 0.01},
    {"temperature": 1.0},
]
DRAFTS = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 3, "adaptive": False}


def random_requests(seed, lengths, reply_length, vocab_size):
    """Each prompt has few different tokens, so that n-grams draft."""
    draw, requests = random.Random(seed), []
    for index, length in enumerate(lengths):
        prompt = draw.choices(draw.sample(range(vocab_size), min(vocab_size, 12)), k=length)
        sampling = SAMPLING[index % len(SAMPLING)] | {"seed": draw.getrandbits(40), "logprobs": 1 + index % 3}
        requests.append((prompt, sampling | {"max_tokens": reply_length, "ignore_eos": True}))
    return requests


def run(llm, requests, adapters=None, **settings):
    params = [SamplingParams(**own | settings) for _, own in requests]
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    return llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)


def _bits(entries):
    return [{token_id: (got.logprob.hex(), got.rank) for token_id, got in entry.items()} for entry in entries]


def replies_of(results):
    return [(result.outputs[0].token_ids, _bits(result.outputs[0].logprobs)) for result in results]


def regimes_that_differ(
    folder, seed=0, lengths=(27, 1, 14, 5, 9), reply_length=12, vocab_size=TINY["vocab_size"], drafts=DRAFTS,
    block_size=4, adapters=None, **settings,
):  # fmt: skip
    """The names of the ways to run some requests that give other bits than each has alone."""
    requests, draw = random_requests(seed, lengths, reply_length, vocab_size), random.Random(seed)
    adapters = adapters or [None] * len(requests)
    found, longest = {}, max(lengths) + reply_length + 1
    settings |= {"block_size": block_size, "max_model_len": longest}

    def shuffled(llm, requests, **asked):
        order = draw.sample(range(len(requests)), len(requests))
        results = run(llm, [requests[at] for at in order], [adapters[at] for at in order], **asked)
        return [results[order.index(at)] for at in range(len(order))]

    def scored(llm):
        """Each prompt with its reply, as one prompt."""
        whole = [
            (prompt + reply, own | {"prompt_logprobs": own["logprobs"]})
            for (prompt, own), (reply, _) in zip(requests, expected, strict=True)
        ]
        entries = [result.prompt_logprobs[-reply_length:] for result in shuffled(llm, whole, max_tokens=1)]
        return [(reply, _bits(own)) for (reply, _), own in zip(expected, entries, strict=True)]

    roomy = {"num_gpu_blocks_override": 4 * len(lengths) * (longest // block_size + 2)}
    with load(folder, enable_prefix_caching=False, **roomy, **settings) as llm:
        expected = replies_of(run(llm, [own], [adapter])[0] for own, adapter in zip(requests, adapters, strict=True))
        found["in a batch"] = replies_of(shuffled(llm, requests))
        found["scored as a prompt"] = scored(llm)

    chunk = draw.randrange(len(lengths) + 2, max(lengths) // 2)
    with load(folder, max_num_batched_tokens=chunk, **roomy, **settings) as llm:
        found["in chunks"] = replies_of(shuffled(llm, requests))
        found["scored in chunks"] = scored(llm)
        again = [result for _ in range(settings.get("data_parallel_size", 1)) for result in shuffled(llm, requests)]
        assert any(result.num_cached_tokens for result in again)
        found["from the prefix cache"] = replies_of(again[-len(requests) :])

    pool = _pages_of_one_request(folder, chunk, settings)
    with load(folder, max_num_batched_tokens=chunk, num_gpu_blocks_override=pool, **settings) as llm:
        for _ in range(10):  # in some orders, the requests fit
            llm.reset_prefix_cache()
            found["after preemption"] = replies_of(shuffled(llm, requests))
            if llm.session.engine.stats.preemptions:
                break
        assert llm.session.engine.stats.preemptions

    with load(folder, speculative_config=drafts, **roomy, **settings) as llm:
        found["with drafts"] = replies_of(shuffled(llm, requests))
        assert llm.session.engine.stats.drafted_tokens
    return {name for name, replies in found.items() if replies != expected}


def _pages_of_one_request(folder, chunk, settings):
    options = engine_options(folder, **settings)
    caches = MetaModel(describe_model(ConfigFiles(options, config_only=True)), options, "cpu").caches
    return KVLayout(caches, options.block_size, 0, 0).paging.most_held(options.max_model_len, chunk) + 2
