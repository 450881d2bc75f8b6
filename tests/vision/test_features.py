"""Pictures together with the engine's other features."""

from dataclasses import replace

import pytest
import torch

from tests.engine.drafters import Eagle3Reference
from tests.lora.adapters import save_adapter
from tests.runner.replayed_rank import RunAgain
from tests.vision.checkpoints import FAMILIES, ID, VOCAB_SIZE, Reference, noise
from tests.vision.engines import TALL, WIDE, encoder_of, engine_of, generate, mixed_prompts, start
from tokenloom import SamplingParams
from tokenloom.engine import build
from tokenloom.workers import local

opt_in = pytest.mark.opt_in


@pytest.mark.parametrize("family", ["qwen3_5", *(pytest.param(name, marks=opt_in) for name in ("qwen4", "gemma4_moe"))])
def test_pictures_match_beside_graphs_and_drafts(tmp_path, monkeypatch, family):
    reference, graphs = Reference.saved(tmp_path, family), RunAgain()
    monkeypatch.setattr(local, "build_engine", lambda *arguments: build.build_engine(*arguments[:3], graphs))
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "adaptive": False}
    with start(reference, speculative_config=drafts, max_num_batched_tokens=16, max_num_seqs=3) as llm:
        prompts = [*mixed_prompts(reference), reference.prompt("{}" + " behind it" * 5, TALL)]
        reference.assert_matches(prompts, generate(llm, prompts, max_tokens=12))
        assert llm.session.engine.stats.drafted_tokens > 0
    assert graphs.full_replays > 10
    assert graphs.piecewise_batches


@opt_in
def test_pictures_match_with_an_eagle_drafter(tmp_path):
    usual = FAMILIES["qwen3_vl"]
    qwen = Reference.saved(tmp_path, replace(usual, text=usual.text | {"num_hidden_layers": 6}))
    text_model = torch.nn.Module()
    text_model.config = qwen.model.config.text_config
    drafts = Eagle3Reference(text_model, draft_vocab_size=VOCAB_SIZE).save(tmp_path / "drafter")
    with start(qwen, speculative_config=drafts | {"adaptive": False}, max_num_batched_tokens=16) as llm:
        prompts = mixed_prompts(qwen)
        qwen.assert_matches(prompts, generate(llm, prompts, max_tokens=12))
        assert llm.session.engine.stats.drafted_tokens > 0


def test_an_adapter_of_the_decoder_reads_pictures_that_exceed_the_steps_limit(gemma, tmp_path):
    tuned = save_adapter(gemma.model, tmp_path / "adapter", r".*language_model.*\.(q|v|down)_proj")
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, logit_bias=dict.fromkeys(ID.values(), -100))
    with start(gemma, enable_lora=True, max_num_batched_tokens=4, max_num_seqs=2) as llm:
        prompts = mixed_prompts(gemma)[:1]
        gemma.assert_matches(prompts, llm.generate(prompts, params))
        adapted = Reference(gemma.folder, gemma.family, tuned.model, gemma.processor)
        adapted.assert_matches(prompts, llm.generate(prompts, params, lora_request=tuned.request))
        assert encoder_of(llm).encoded == 2


@pytest.mark.parametrize("drafts", [None, pytest.param({"method": "ngram", "adaptive": False}, marks=opt_in)])
def test_qwen_4s_reply_may_begin_in_the_block_that_a_picture_ends_in(tmp_path, drafts):
    reference = Reference.saved(tmp_path, "qwen4")
    prompts = [reference.prompt("abcd"[:shift] + "See this {}", WIDE) for shift in range(4)]
    with start(reference, speculative_config=drafts) as llm:
        reference.assert_matches(prompts, generate(llm, prompts, max_tokens=20))


def test_gemma_3_reads_each_crop_both_ways_and_apart(gemma):
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": 3}
    prompts = [gemma.prompt("See {} {}.", WIDE, TALL, pan_and_scan_min_ratio_to_activate=1.2, **crops)]
    with start(gemma, max_num_batched_tokens=16) as llm:
        [result] = generate(llm, prompts, prompt_logprobs=1)
    assert result.prompt_token_ids.count(ID["<img>"]) == 9 * (3 + 1)
    gemma.assert_matches(prompts, [result])


@opt_in
def test_pages_with_pictures_come_back_from_the_host(qwen):
    with start(qwen, num_gpu_blocks_override=24, max_model_len=90, kv_offloading_size=0.01) as llm:
        prompts = [qwen.prompt("{} and a few pages of text", noise(70, 30, seed)) for seed in range(4)]
        for prompt in prompts:
            generate(llm, [prompt])
        qwen.assert_matches(prompts[:1], generate(llm, prompts[:1]))
        assert engine_of(llm).stats().host_cached_tokens > 0


@opt_in
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "gemma4_moe"])
@pytest.mark.parametrize("tensor_parallel_size", [1, 2])
def test_data_parallel_groups_need_not_all_have_pictures(tmp_path, family, tensor_parallel_size):
    reference = Reference.saved(tmp_path, family)
    layout = {"data_parallel_size": 2, "tensor_parallel_size": tensor_parallel_size, "enable_expert_parallel": True}
    with start(reference, max_num_batched_tokens=24, **layout) as llm:
        for prompts in (mixed_prompts(reference)[:1], mixed_prompts(reference)[1:]):
            reference.assert_matches(prompts, generate(llm, prompts))
