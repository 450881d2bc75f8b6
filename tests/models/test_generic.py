"""The generic path: transformers' own modules on our cache, scheduler and sampler."""

import logging
import os
from collections import Counter

import pytest
import torch
import transformers

from tests.gpu_oracle import assert_matches_in_16_bits
from tests.models.all_architectures import tiny_model, try_architecture, walk
from tests.oracle import (
    assert_matches,
    assert_matches_in_every_regime,
    generate,
    load,
    random_model,
    random_prompts,
    save_random_model,
)
from tests.runner import test_graphs
from tests.runner.replayed_rank import RunAgain, run_job
from tokenloom import LLM, SamplingParams
from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.parallel.launch import RankInfo

TINY_POOL = {"max_num_seqs": 1, "num_gpu_blocks_override": 8}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 32}


# Learned positions; a window, a scaled head and a layer norm; keys and values of unlike size, with experts.
@pytest.mark.parametrize("model_type", ["gpt2", "cohere2", "deepseek_v2"])
def test_a_family_that_is_not_built_in_matches_and_says_how_it_runs(tmp_path, model_type, caplog):
    model = tiny_model(model_type)
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    model.save_pretrained(tmp_path)
    with caplog.at_level(logging.WARNING):
        assert_matches_in_every_regime(model, tmp_path, 3e-4)
    assert "runs through transformers' own modules" in caplog.text


def test_a_running_model_does_not_change_with_its_files(tmp_path):
    model, prompts = tiny_model("gpt2"), random_prompts(9)
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    model.save_pretrained(tmp_path)
    with load(tmp_path) as llm, (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
        file.flush()
        assert_matches(model, generate(llm, prompts), 3e-4)


def test_a_built_in_family_takes_it_by_flag_with_sinks_drafts_and_graphs(tmp_path):
    settings = {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}
    model = save_random_model(tmp_path, "gpt_oss", vocab_size=6, **settings)
    job = test_graphs.job_for(tmp_path, {"method": "ngram"}, model_impl="transformers")
    outcome = run_job(job, RankInfo(), RunAgain())
    test_graphs.assert_matches(model, job, outcome.events)
    test_graphs.assert_padded_pieces_ran_beside_decodes(outcome)
    assert outcome.stats.accepted_tokens > 0


def test_replicas_match_and_drafts_stay_within_a_table_of_positions(tmp_path):
    model = tiny_model("opt")
    model.save_pretrained(tmp_path)
    with load(tmp_path, data_parallel_size=2, speculative_config={"method": "ngram", "adaptive": False}) as llm:
        assert_matches(model, generate(llm, random_prompts(5, 250, 9), ignore_eos=True), 3e-4)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("gemma2", "softcap"),
        ("llama4_text", "neither causal nor a sliding window"),
        ("doge", "computes attention masks itself"),
        ("roberta", "position_ids"),
        ("bloom", "attention interface"),
        ("jamba", "keep a state"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_cause(tmp_path, model_type, reason):
    outcome = try_architecture(model_type, tmp_path)
    assert outcome.kind == "refused"
    assert reason in outcome.reason


def test_positions_that_depend_on_the_other_tokens_are_refused(tmp_path):
    rope = LONG_ROPE | {"factor": 8.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = save_random_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    with pytest.raises(ModelError, match=r"Phi3ForCausalLM.*--max-model-len"):
        load(tmp_path, model_impl="transformers", max_model_len=64)
    with load(tmp_path, model_impl="transformers") as llm:
        assert_matches(model, generate(llm, random_prompts(20, 3)), 3e-4)

    # Without its chunks, Llama 4 still scales far queries, by the length of transformers' cache.
    settings = {"no_rope_layers": [1, 0], "attention_chunk_size": 256, "floor_scale": 64, "intermediate_size_mlp": 72}
    save_random_model(tmp_path / "far", "llama4_text", head_dim=8, num_local_experts=2, **settings)
    with pytest.raises(ModelError, match="length of transformers' own cache"):
        load(tmp_path / "far")


def test_options_and_checkpoints_that_it_cannot_take_are_refused(tmp_path):
    model = save_random_model(tmp_path, "starcoder2")
    with pytest.raises(ConfigError, match="quantisation"):
        load(tmp_path, quantization="fp8")
    with pytest.raises(ConfigError, match="a draft model"):
        load(tmp_path, speculative_config={"method": "mtp"})
    with pytest.raises(ModelError, match="Starcoder2ForTokenClassification is not supported"):
        load(tmp_path, hf_overrides={"architectures": ["Starcoder2ForTokenClassification"]})
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "1.mlp" not in k})
    with pytest.raises(ModelError, match=r"lacks the tensor model\.layers\.1\.mlp"):
        load(tmp_path)


@pytest.mark.gpu
def test_it_matches_in_16_bits_under_graphs(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = random_model("qwen3", device="cuda", vocab_size=4099, max_position_embeddings=2048, head_dim=128, **sizes)
    assert_matches_in_16_bits(model, tmp_path, model_impl="transformers", max_num_seqs=16)
    with load(tmp_path, device="cuda", dtype="bfloat16", model_impl="transformers", **TINY_POOL) as llm:
        assert llm.session.engine.engine.runner.decode_steps.has_graphs


@pytest.mark.opt_in
def test_gpt2_with_its_real_weights_gives_transformers_greedy_tokens():
    name, prompts = "openai-community/gpt2", ["The capital of France is", "def fibonacci(n):\n", "Once upon a time"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with LLM(name, device="cpu") as llm:
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=32))
    for result in results:
        expected = model.generate(torch.tensor([result.prompt_token_ids]), do_sample=False, max_new_tokens=32)
        assert result.prompt_token_ids + result.outputs[0].token_ids == expected[0].tolist()


@pytest.mark.opt_in
def test_of_all_causal_models_a_hundred_match_and_none_is_wrong():
    outcomes = dict(walk())
    assert {name: outcome for name, outcome in outcomes.items() if outcome.kind == "wrong"} == {}
    counts = Counter(outcome.kind for outcome in outcomes.values())
    assert counts["built in"] + counts["generic"] >= 100
