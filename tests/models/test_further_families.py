import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.loading.test_checkpoints import edit_config, edit_weights
from tests.models.catalog import FAMILIES, random_family, save_tiny
from tests.oracle import (
    assert_matches,
    assert_matches_in_every_regime,
    generate,
    load,
    random_prompts,
    reference_logprobs,
)
from tests.runner import test_graphs
from tests.runner.replayed_rank import RunAgain, run_job
from tokenloom import LLM, SamplingParams
from tokenloom.core.errors import ModelError
from tokenloom.parallel.launch import RankInfo

TOLERANCE = 3e-4
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
LAYOUTS = {
    "tp2": {"tensor_parallel_size": 2},
    "tp3": {"tensor_parallel_size": 3},
    "dp2": {"data_parallel_size": 2, "enable_expert_parallel": True, "moe_dispatcher": "dynamic"},
}


def assert_matches_in_one_engine(model, folder, **settings):
    """Chunked, in a batch, well past any window, and from the prefix cache."""
    prompts = random_prompts(40, 1, 9)
    with load(folder, block_size=4, max_num_batched_tokens=17, **settings) as llm:
        results = generate(llm, prompts, prompt_logprobs=1)
        [again] = generate(llm, [prompts[0] + results[0].outputs[0].token_ids + [5, 6]], max_tokens=2)
        unscored = generate(llm, random_prompts(2, 21, 7, seed=1), max_tokens=3)  # which skips most of the last block
    assert again.num_cached_tokens == 44
    assert_matches(model, [*results, again, *unscored], TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_and_uses_every_tensor(tmp_path, caplog, family):
    assert_matches_in_one_engine(save_tiny(tmp_path, family), tmp_path)
    assert "has no use for" not in caplog.text


@pytest.mark.opt_in
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_in_every_regime(tmp_path, family):
    assert_matches_in_every_regime(save_tiny(tmp_path, family), tmp_path, TOLERANCE)


@pytest.mark.opt_in
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_on_several_ranks(tmp_path, family, layout):
    assert_matches_in_one_engine(save_tiny(tmp_path, family), tmp_path, **LAYOUTS[layout])


@pytest.mark.parametrize("family", ["nemotron_h", "gemma4_small", "glm5", "qwen4_exp"])
def test_drafts_and_padded_graphs_leave_the_result_as_it_is(tmp_path, family):
    """These are the families in which a module keeps a state, or leaves something for a later one."""
    six_tokens = {"vocab_size": 6} | ({"vocab_size_per_layer_input": 6} if family == "gemma4_small" else {})
    model = save_tiny(tmp_path, family, **six_tokens)
    job = test_graphs.job_for(tmp_path, NGRAM)
    outcome = run_job(job, RankInfo(), RunAgain())
    test_graphs.assert_matches(model, job, outcome.events)
    assert 0 < outcome.stats.accepted_tokens < outcome.stats.drafted_tokens
    assert outcome.full_replays > 0 < len(outcome.piecewise_batches)


@pytest.mark.opt_in
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_stays_close_with_quantised_weights_and_cache(tmp_path, family):
    """In the mean, since rounding may flip a choice of experts. Where keys are chosen too, flips would swamp it."""
    takes_all = {"num_experts_per_tok": 8, "index_topk": 64} if family in ("deepseek_v32", "glm5") else {}
    model, [prompt] = save_tiny(tmp_path, family, **takes_all), random_prompts(40)
    with load(tmp_path, quantization="int8", kv_cache_dtype="fp8") as llm:
        [result] = generate(llm, [prompt], prompt_logprobs=0)
    got = torch.tensor(
        [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
    )
    expected = reference_logprobs(model, prompt)[range(39), prompt[1:]]
    assert 0 < (got - expected).abs().mean() < expected.std() / 4


def test_longrope_takes_its_long_factors_only_for_a_context_that_is_asked_for(tmp_path):
    model = save_tiny(tmp_path, "phi3", original_max_position_embeddings=32)
    with load(tmp_path, speculative_config=NGRAM) as llm:
        assert llm.session.engine.info.max_model_len == 32
        assert_matches(model, generate(llm, random_prompts(20)), TOLERANCE)
    with load(tmp_path, max_model_len=64) as llm:
        assert_matches(model, generate(llm, random_prompts(40)), TOLERANCE)


def test_qwen_vl_loads_as_first_published(tmp_path):
    """Qwen2.5-VL has its text settings at the top level, and Qwen3-VL its experts' stacks with the inputs first."""
    model, file = save_tiny(tmp_path / "flat", "qwen2_5_vl"), tmp_path / "flat" / "config.json"
    whole = json.loads(file.read_text())
    text = whole.pop("text_config")
    del text["rope_parameters"]
    old_rope = {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    file.write_text(json.dumps(text | whole | old_rope))
    assert_matches_in_one_engine(model, file.parent)

    model, file = save_tiny(tmp_path / "moe", "qwen3_vl_moe"), tmp_path / "moe" / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors.items()}, file)
    assert_matches_in_one_engine(model, file.parent)


def test_minimax_rotates_rotary_dim_channels_whether_or_not_transformers_reads_it(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "minimax_m2")
    edit_config(tmp_path, without=["rope_parameters", "partial_rotary_factor"], rope_theta=100.0, rotary_dim=8)
    as_in_5_17 = transformers.PreTrainedConfig.convert_rope_params_to_dict
    monkeypatch.setattr(transformers.MiniMaxM2Config, "convert_rope_params_to_dict", as_in_5_17)
    assert_matches_in_one_engine(model, tmp_path)


def test_nemotron_loads_under_the_names_of_transformers_modules(tmp_path, caplog):
    model = random_family("nemotron_h")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.norm_f.weight" in load_file(tmp_path / "model.safetensors")
    assert_matches_in_one_engine(model, tmp_path)
    assert "has no use for" not in caplog.text


def test_gemma_4_experts_load_from_under_moe(tmp_path, caplog):
    """As some NVFP4 releases have them."""
    model = save_tiny(tmp_path, "gemma4_moe")

    def one_by_one(tensors):
        for layer in ("model.layers.0", "model.layers.1"):
            gate_up, down = (tensors.pop(f"{layer}.experts.{name}") for name in ("gate_up_proj", "down_proj"))
            for part, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
                tensors |= {f"{layer}.moe.experts.{at}.{part}_proj.weight": x.clone() for at, x in enumerate(stack)}

    edit_weights(tmp_path, one_by_one)
    assert_matches_in_one_engine(model, tmp_path)
    assert "has no use for" not in caplog.text


def test_an_ngram_table_in_fp8_is_scaled_whatever_the_config_says(tmp_path, caplog):
    """The published ones have one scale for all shards, and some configs do not mention it."""
    model, scale = random_family("qwen4_exp"), torch.tensor([0.003], dtype=torch.bfloat16)
    for name, table in model.state_dict().items():
        if name.endswith("ngram_embedding.weight"):
            table.copy_((table / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale)
    model.save_pretrained(tmp_path)

    def in_fp8(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[name.partition("shard_")[0] + "weight_scale"] = scale.clone()

    edit_weights(tmp_path, in_fp8)
    assert_matches_in_one_engine(model, tmp_path)
    assert "has no use for" not in caplog.text
    edit_weights(tmp_path, lambda tensors: tensors.pop("model.layers.0.ple.ple_embedding.ngram_embedding.weight_scale"))
    with pytest.raises(ModelError, match=r"lacks the tensor .*ngram_embedding\.weight_scale"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "problem"),
    [
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type 'per_head' is not supported"),
        ("laguna", {"moe_router_logit_softcapping": 5.0}, "moe_router_logit_softcapping 5.0 is not supported"),
        ("muse_glimmer", {"layer_rope_theta": [100.0, 0, 7.0]}, "layer_rope_theta has 7.0"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(tmp_path, family, settings, problem):
    save_tiny(tmp_path, family)
    with pytest.raises(ModelError, match=problem):
        load(tmp_path, hf_overrides=settings)


def test_a_family_that_needs_a_newer_transformers_says_which(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"architectures": ["Qwen4ForCausalLM"], "model_type": "qwen4_text"}')
    monkeypatch.delitem(transformers.CONFIG_MAPPING._mapping, "qwen4_text", raising=False)
    with pytest.raises(ModelError, match=r"pip install 'transformers>=5\.27\.1'"):
        load(tmp_path, load_format="dummy")


@pytest.mark.opt_in
def test_olmo_2_gives_transformers_greedy_tokens_with_its_trained_weights():
    name = "allenai/OLMo-2-0425-1B-Instruct"
    with LLM(name, device="cpu", dtype="float32", max_model_len=128, num_gpu_blocks_override=16) as llm:
        [result] = llm.chat(
            [{"role": "user", "content": "Why is the sky blue?"}], SamplingParams(temperature=0, max_tokens=24)
        )
    prompt, tokens = result.prompt_token_ids, result.outputs[0].token_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0]
    assert len(tokens) == 24
    assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens
