"""Adapters in bf16 under real graphs: the error against float32 is at most twice that of PEFT's own bf16."""

import pytest
import torch

from tests.gpu_oracle import logprob_errors, round_weights
from tests.lora.adapters import Tuned, generate_with, save_wide_adapter
from tests.oracle import load, random_model, random_prompts

pytestmark = pytest.mark.gpu

WIDE = {"vocab_size": 2048, "hidden_size": 2048, "num_attention_heads": 16, "max_position_embeddings": 2048}
MODELS = {
    "qwen3": {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    | {"head_dim": 128},
    # Every token takes every expert, so that no rounding changes a route.
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "num_key_value_heads": 4},
    "deepseek_v3": {"intermediate_size": 4096, "num_key_value_heads": 16, "first_k_dense_replace": 2},
}
BATCHES = [(3,), (700,), (40, 900, 5, 64, 17), *([5 + row % 37 for row in range(size)] for size in (7, 32, 140))]


@pytest.mark.parametrize("family", MODELS)
def test_mixed_adapters_match_peft_in_bf16(tmp_path, family):
    base = random_model(family, device="cuda", **WIDE | MODELS[family])
    round_weights(base).save_pretrained(tmp_path / "base")
    tuned = [save_wide_adapter(base, tmp_path / str(rank), seed=rank, r=rank) for rank in (16, 5, 32)]
    tuned.append(Tuned(base, None))
    peers = [round_weights(own.model) for own in tuned]
    settings = {"device": "cuda", "dtype": torch.bfloat16, "num_gpu_blocks_override": 4096, "max_lora_rank": 32}
    with load(tmp_path / "base", enable_lora=True, **settings) as llm:
        assert llm.session.engine.engine.runner.decode_steps.has_graphs
        for seed, lengths in enumerate(BATCHES):
            prompts = random_prompts(*lengths, seed=seed, vocab_size=WIDE["vocab_size"])
            each = [tuned[at % len(tuned)] for at in range(len(prompts))]
            results = generate_with(llm, prompts, each, max_tokens=24, logprobs=20, prompt_logprobs=1)
            for at, (own, peer) in enumerate(zip(tuned[: len(prompts)], peers, strict=False)):
                ours, theirs = logprob_errors(results[at :: len(tuned)], own.model, peer)
                assert ours <= 2 * theirs, (len(prompts), at, ours, theirs)
