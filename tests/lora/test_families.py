"""Adapters of every kind of layer, of every family, and over quantised weights."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.lora.adapters import (
    ENDS,
    Tuned,
    assert_all_differ,
    assert_each_matches,
    generate_with,
    save_adapter,
    save_wide_adapter,
)
from tests.marks import opt_in_unless
from tests.models.every_family import SAVERS
from tests.moe import quantized
from tests.moe import tiny as moe
from tests.oracle import load, random_prompts, save_random_model
from tests.quant.writers import save_scheme
from tests.vision.checkpoints import ID, Reference
from tests.vision.engines import mixed_prompts, start
from tokenloom import LoRARequest, SamplingParams
from tokenloom.core.errors import InvalidRequestError

BY_DEFAULT = {"granite", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "glm5", "gemma3", "nemotron_latent", "phi3"}


def assert_two_match_beside_the_base(base, folder, model_folder, ends=ENDS, **settings):
    tuned = [
        save_wide_adapter(base, folder / "first", ends, seed=1, r=3),
        Tuned(base, None),
        save_wide_adapter(base, folder / "second", [], seed=2, r=2),
    ]
    assert_all_differ(tuned, random_prompts(9)[0])
    with load(model_folder, enable_lora=True, max_loras=2, max_lora_rank=3, **settings) as llm:
        assert_each_matches(llm, random_prompts(9, 30, 40), tuned, 5e-4, max_tokens=3, prompt_logprobs=1)
        assert_each_matches(llm, random_prompts(7, 3, 12, seed=1), tuned, 5e-4, max_tokens=2)


@pytest.mark.parametrize("family", opt_in_unless(SAVERS, BY_DEFAULT))
def test_a_family_matches_peft(tmp_path, family):
    base = moe.following_its_limit(SAVERS[family](tmp_path / "base"))
    ends = {"muse_glimmer": ["lm_head"]}.get(family, [*ENDS, "embeddings"])
    assert_two_match_beside_the_base(base, tmp_path, tmp_path / "base", ends, language_model_only=True)


@pytest.mark.parametrize("name", opt_in_unless(quantized.CHECKPOINTS, {"compressed int8, some modules ignored"}))
def test_adapters_run_over_8_bit_weights(tmp_path, name):
    base = quantized.save(tmp_path / "base", name)
    assert_two_match_beside_the_base(base, tmp_path, tmp_path / "base", ends=[])


@pytest.mark.parametrize("name", opt_in_unless(["awq", "gptq", "compressed nvfp4", "compressed, mixed"], {"awq"}))
def test_adapters_run_over_4_bit_weights(tmp_path, name):
    base = save_scheme(tmp_path / "base", name)
    assert_two_match_beside_the_base(base, tmp_path, tmp_path / "base", ends=[])


@pytest.mark.parametrize("together", [False, True])
def test_tied_ends_change_apart_unless_the_adapter_ties_them_too(tmp_path, together):
    base = save_random_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    tuned = [
        save_adapter(base, tmp_path / end, [end], seed, ensure_weight_tying=together) for seed, end in enumerate(ENDS)
    ]
    with load(tmp_path / "base", enable_lora=True) as llm:
        assert_each_matches(llm, random_prompts(9, 5), tuned)


@pytest.mark.parametrize(
    ("family", "block", "matrices"),
    [("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")), ("mixtral", "block_sparse_moe", ("w1", "w3", "w2"))],
)
def test_experts_that_are_stored_one_by_one_match_the_merged_model(tmp_path, family, block, matrices):
    """So PEFT saved them under transformers 4. Some experts lack a matrix, and the router is changed too."""
    base = SAVERS[family](tmp_path / "base")
    weights, factors, generator = load_file(tmp_path / "base/model.safetensors"), {}, torch.Generator().manual_seed(0)
    modules = ["gate", *(f"experts.{at // 3}.{matrices[at % 3]}" for at in range(15) if at % 4)]
    for module in (f"model.layers.0.{block}.{module}" for module in modules):
        rows, columns = weights[f"{module}.weight"].shape
        a, b = (0.2 * torch.randn(shape, generator=generator) for shape in [(4, columns), (rows, 4)])
        factors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        weights[f"{module}.weight"] += 2 * b @ a
    base.config.save_pretrained(tmp_path / "merged")
    save_file(weights, tmp_path / "merged/model.safetensors", {"format": "pt"})
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    tuned = [Tuned(type(base).from_pretrained(tmp_path / "merged"), LoRARequest("old", 1, tmp_path)), Tuned(base, None)]
    assert_all_differ(tuned, random_prompts(9)[0])
    with load(tmp_path / "base", enable_lora=True, max_lora_rank=4) as llm:
        assert_each_matches(llm, random_prompts(20, 5), tuned)


def test_stacked_experts_are_read_as_the_peft_that_saved_them_meant(tmp_path):
    """Up to 0.19.0, A and B had each other's role. In the square gate_up_proj only the version tells."""
    base = SAVERS["qwen3_moe"](tmp_path / "base", moe_intermediate_size=24)
    tuned = save_adapter(base, tmp_path / "new", [], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    new, old = load_file(tmp_path / "new/adapter_model.safetensors"), {}
    for a, b in ((name, name.replace("lora_A", "lora_B")) for name in new if "lora_A" in name):
        old[a] = new[b].unflatten(1, (4, -1)).permute(2, 1, 0).flatten(0, 1).contiguous()
        old[b] = new[a].unflatten(0, (-1, 4)).permute(2, 1, 0).flatten(1).contiguous()
    save_file(old, tmp_path / "adapter_model.safetensors")
    config = json.loads((tmp_path / "new/adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"peft_version": "0.18.1"}))
    with load(tmp_path / "base", enable_lora=True) as llm:
        assert_each_matches(llm, random_prompts(9, 9), [tuned, Tuned(tuned.model, LoRARequest("old", 1, tmp_path))])


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("through_transformers", [False, True])
def test_all_linear_reaches_the_experts_whoever_saves_it(tmp_path, family, through_transformers):
    """PEFT gives the fused gate and up projections twice the rank, which --max-lora-rank allows for."""
    base = SAVERS[family](tmp_path / "base")
    tuned = save_adapter(base, tmp_path / "adapter", "all-linear", through_transformers=through_transformers)
    assert any("experts" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    with load(tmp_path / "base", enable_lora=True, max_lora_rank=4) as llm:
        assert_each_matches(llm, random_prompts(9), [tuned])


def test_an_adapter_of_the_decoder_sees_pictures(tmp_path):
    """PEFT puts factors on the tower's projections too, where training on text leaves B at zero."""
    plain = Reference.saved(tmp_path / "base", "gemma3")
    tuned = save_adapter(plain.model, tmp_path / "both", ["q_proj", "v_proj", "embed_tokens"])
    for name, tensor in tuned.model.named_parameters():
        if "vision_tower" in name and "lora_B" in name:
            tensor.data.zero_()
    tuned.model.save_pretrained(tmp_path / "text", save_embedding_layers=False)
    prompts = mixed_prompts(plain)[:2]
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2, logit_bias=dict.fromkeys(ID.values(), -100))
    with start(plain, enable_lora=True) as llm:
        with pytest.raises(InvalidRequestError, match="a vision tower takes no adapters"):
            llm.generate(prompts, params, lora_request=tuned.request)
        results = llm.generate(prompts, params, lora_request=LoRARequest("text", 1, tmp_path / "text"))
        replace(plain, model=tuned.model).assert_matches(prompts, results)
        plain.assert_matches(prompts, llm.generate(prompts, params))


def test_every_kind_of_slot_outlasts_sleep_and_changes_no_bit_of_its_neighbours(tmp_path):
    base = SAVERS["deepseek_v3"](tmp_path / "base")
    tuned = [save_wide_adapter(base, tmp_path / str(seed), seed=seed, r=16, lora_alpha=16) for seed in range(2)]
    moved = Tuned(tuned[0].model, LoRARequest("in the third slot", 3, tuned[0].request.path))
    prompts, settings = random_prompts(5, 3), {"enable_sleep_mode": True, "batch_invariant": True, "max_loras": 3}
    with load(tmp_path / "base", enable_lora=True, **settings) as llm:
        [alone] = assert_each_matches(llm, prompts[:1], tuned[:1], 5e-4, max_tokens=2)
        llm.sleep(1)
        llm.wake_up()
        same, _, other = generate_with(llm, [*prompts, prompts[0]], [*tuned, moved], max_tokens=2)
    assert alone.outputs[0].logprobs == same.outputs[0].logprobs == other.outputs[0].logprobs


def test_an_embedding_that_has_a_norm_of_its_own_takes_no_adapter(tmp_path):
    tuned = save_adapter(SAVERS["muse_glimmer"](tmp_path / "base"), tmp_path / "ends", ENDS)
    with load(tmp_path / "base", enable_lora=True) as llm, pytest.raises(InvalidRequestError, match="embedding norm"):
        llm.generate([1], lora_request=tuned.request)
