"""Each family that sees, against transformers in float32."""

import pytest

from tests.marks import opt_in_unless
from tests.vision.checkpoints import FAMILIES, Reference, noise
from tests.vision.engines import SMALL, TALL, WIDE, encoder_of, engine_of, generate, mixed_prompts, start

_NEAR_COPIES = {"qwen3_5_moe", "qwen4_moe", "qwen4_exp", "qwen3_vl_moe", "ministral3", "smolvlm"}


@pytest.mark.parametrize("family", opt_in_unless(FAMILIES, FAMILIES.keys() - _NEAR_COPIES))
def test_a_family_matches_transformers_in_every_regime(tmp_path, family):
    reference = Reference.saved(tmp_path, family)
    prompts = mixed_prompts(reference)
    with start(reference) as llm:
        [alone] = generate(llm, prompts[:1], prompt_logprobs=2)
        reference.assert_matches(prompts[:1], [alone])
        llm.reset_prefix_cache()
        reference.assert_matches(prompts, generate(llm, prompts))

        later = [
            reference.prompt("See the {} and\n{}\nthen say all. And now?", WIDE, TALL),
            reference.prompt("See the {} and\n{}\nthen say all.", WIDE, noise(*TALL.size, seed=9)),
        ]
        same, other = results = generate(llm, later)
        reference.assert_matches(later, results)
        assert same.num_cached_tokens >= len(alone.prompt_token_ids) - 4
        assert other.num_cached_tokens < len(alone.prompt_token_ids) - 16
        assert encoder_of(llm).encoded == 4
        paging = engine_of(llm).scheduler.config.paging

    # The pool holds one request, with a chunk as long as Gemma's largest picture.
    length = len(alone.prompt_token_ids) + 48
    pages = paging.most_held(length, length)
    with start(reference, max_num_batched_tokens=7, num_gpu_blocks_override=pages, max_model_len=length) as llm:
        reference.assert_matches(prompts, generate(llm, prompts, prompt_logprobs=1))
        crowd = [reference.prompt(f"{row}{{}} ok", (TALL, SMALL)[row % 2]) for row in range(4)]
        reference.assert_matches(crowd, generate(llm, crowd, max_tokens=60))
        assert llm.session.engine.stats.preemptions > 0
        assert llm.session.engine.stats.used_pages == 0
        assert encoder_of(llm).encoded == 3


@pytest.mark.parametrize("family", opt_in_unless(FAMILIES, {"qwen3_vl"}))
def test_a_family_matches_transformers_on_two_ranks(tmp_path, family):
    reference = Reference.saved(tmp_path, family)
    prompts = mixed_prompts(reference)
    with start(reference, tensor_parallel_size=2, max_num_batched_tokens=24) as llm:
        reference.assert_matches(prompts, generate(llm, prompts, prompt_logprobs=1))
