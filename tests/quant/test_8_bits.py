import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from tests.models.tiny import save_family
from tests.moe.quantized import (
    BLOCK_FP8,
    CHECKPOINTS,
    FP8,
    INT8,
    WIDE,
    compressed_tensors,
    in_8_bits,
    rounded,
    save,
    save_quantized,
)
from tests.moe.tiny import FAMILIES
from tests.oracle import assert_matches, generate, load, random_model, random_prompts, reference_logprobs
from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.core.options import engine_options
from tokenloom.kernels.matrix import dequantize
from tokenloom.layers.linear import Linear
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model


def loaded_model(llm):
    return llm.session.engine.engine.runner.model


def meta_model(folder, **settings):
    options = engine_options(folder, **settings)
    return MetaModel(describe_model(ConfigFiles(options, config_only=True)), options, "cpu")


def errors_of(model, results):
    """Of the first prompt's logprobs."""
    prompt, entries = results[0].prompt_token_ids, results[0].prompt_logprobs
    got = torch.tensor([entry[token_id].logprob for entry, token_id in zip(entries[1:], prompt[1:], strict=True)])
    return (got - reference_logprobs(model, prompt)[range(len(got)), prompt[1:]]).abs()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_quantised_checkpoint_stays_so_and_matches_its_dequantised_reference(tmp_path, name, caplog):
    meant = save(tmp_path, name)
    with load(tmp_path) as llm:
        assert_matches(meant, generate(llm, random_prompts(70, 5), prompt_logprobs=1, max_tokens=3))
        held = sum(parameter.nbytes for parameter in loaded_model(llm).parameters())
    assert "has no use for" not in caplog.text
    assert ("kept dequantised, such as model.layers.0.self_attn.q_proj" in caplog.text) == ("ignored" in name)
    assert held == sum(parameter.nbytes for parameter in meta_model(tmp_path).model.parameters())
    assert held < 0.6 * sum(parameter.nbytes for parameter in meant.parameters())


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("fp8 in blocks", {"tensor_parallel_size": 2}),
        ("mxfp4", {"tensor_parallel_size": 4, "expert_parallel_size": 2, "moe_dispatcher": "dynamic"}),
    ],
)
def test_ranks_cut_on_block_edges_and_match_the_reference(tmp_path, name, layout):
    meant = save(tmp_path, name)
    assert meta_model(tmp_path, **layout).model.model.layers[0].mlp.bank.up.shape[1] == 2 * (
        64 if "mx" in name else 256
    )
    with load(tmp_path, **layout) as llm:
        assert_matches(meant, generate(llm, random_prompts(21, 5), prompt_logprobs=1, max_tokens=3))


@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "fp8"), ("granitemoe", "int8"), ("glm4_moe", "int8")])
def test_quantising_at_load_gives_each_row_a_scale(tmp_path, family, kind):
    convert = in_8_bits(FP8 if kind == "fp8" else INT8, 1, None)
    meant = save_quantized(random_model(family, **FAMILIES[family]), tmp_path, convert, None)
    with load(tmp_path, quantization=kind) as llm:
        assert_matches(meant, generate(llm, random_prompts(20), prompt_logprobs=1, max_tokens=3))
        output = loaded_model(llm).model.layers[0].self_attn.o_proj
        weight = dequantize(output.matrix, torch.float32)
        torch.testing.assert_close(weight, meant.model.layers[0].self_attn.o_proj.weight)


def test_gpt_oss_in_16_bits_can_be_quantised_at_load(tmp_path):
    def convert(name, tensor):
        if not name.endswith("_proj"):
            return in_8_bits(INT8, 1, None)(name, tensor)
        return {}, in_8_bits(INT8, 1, None)(f"{name}.weight", tensor.mT)[1].mT

    meant = save_quantized(random_model("gpt_oss", **FAMILIES["gpt_oss"]), tmp_path, convert, None)
    with load(tmp_path, quantization="int8") as llm:
        assert_matches(meant, generate(llm, random_prompts(20), max_tokens=3))


def test_the_checkpoint_decides_where_its_config_does_not_list_what_it_left_alone(tmp_path):
    convert = in_8_bits(FP8, 128, 128, "_scale_inv", kept=r"o_proj|layers\.2\.mlp")
    meant = save_quantized(random_model("qwen3_moe", **FAMILIES["qwen3_moe"]), tmp_path, convert, BLOCK_FP8)
    with load(tmp_path) as llm:
        assert_matches(meant, generate(llm, random_prompts(20), max_tokens=3))


def test_modules_to_not_convert_names_whole_parts_of_a_path():
    config = BLOCK_FP8 | {"modules_to_not_convert": ["mlp.gate", "model.layers.1", "model.layers.*.self_attn.o_proj"]}
    model = meta_model("Qwen3-8B", hf_overrides={"quantization_config": config, "num_hidden_layers": 11}).model
    plain = {name for name, layer in model.named_modules() if isinstance(layer, Linear) and layer.matrix.format is None}
    others = {f"model.layers.1.{name}" for name in ("self_attn.qkv_proj", "mlp.gate_up_proj", "mlp.down_proj")}
    assert plain == {"lm_head", *others, *(f"model.layers.{layer}.self_attn.o_proj" for layer in range(11))}


@pytest.mark.parametrize(
    ("dtype", "block", "config"), [(FP8, 128, BLOCK_FP8), (INT8, None, compressed_tensors("int", "channel"))]
)
def test_naming_the_w8a8_kernel_rounds_the_activations_too(tmp_path, dtype, block, config):
    model = random_model("qwen3_moe", **FAMILIES["qwen3_moe"] | WIDE | {"num_hidden_layers": 1})
    meant = save_quantized(model, tmp_path, in_8_bits(dtype, block or 1, block), config)
    meant.set_experts_implementation("eager")

    class RoundingInputs(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is F.linear and len(args[1]) not in (model.config.num_experts, model.config.vocab_size):
                args = (rounded(args[0], dtype, 1, block)[2], *args[1:])
            return function(*args, **kwargs or {})

    with load(tmp_path, kernels={"scaled_linear": "torch"}) as llm:
        results = generate(llm, random_prompts(30), prompt_logprobs=0, max_tokens=1)
    # The median: a value on the edge between two steps may round either way.
    assert errors_of(meant, results).median() > 1e-3
    with RoundingInputs():
        assert errors_of(meant, results).median() < 1e-5


@pytest.mark.parametrize(
    ("family", "names"),
    [("qwen3", None), ("qwen3", "{0}_proj.{0}_scale"), ("qwen2", "{0}_scale")],
    ids=["no scales", "ModelOpt's, behind a norm", "compressed-tensors'"],
)
def test_an_fp8_cache_matches_a_reference_that_rounds_its_keys_and_values(tmp_path, family, names, caplog):
    scales = [{"k": 0.013, "v": 0.021}, {"k": 3.0, "v": 0.004}] if names else [{"k": 1.0, "v": 1.0}] * 2

    def attend(module, query, key, value, *given, **settings):
        own = scales[module.layer_idx].values()
        key, value = (
            (x / scale).clamp(-448, 448).to(FP8).float() * scale for x, scale in zip((key, value), own, strict=True)
        )
        return transformers.models.qwen3.modeling_qwen3.eager_attention_forward(
            module, query, key, value, *given, **settings
        )

    transformers.AttentionInterface.register("fp8_cache", attend)
    transformers.AttentionMaskInterface.register("fp8_cache", transformers.masking_utils.eager_mask)
    model = random_model(family, head_dim=16)
    saved = {
        f"model.layers.{layer}.self_attn.{names.format(part)}": torch.tensor(scale)
        for layer, own in enumerate(scales if names else [])
        for part, scale in own.items()
    }
    model.save_pretrained(tmp_path)
    save_file(load_file(tmp_path / "model.safetensors") | saved, tmp_path / "scaled")
    (tmp_path / "scaled").replace(tmp_path / "model.safetensors")
    with load(tmp_path) as llm:
        assert_matches(model, generate(llm, random_prompts(6), max_tokens=2))
    with load(tmp_path, kv_cache_dtype="fp8", max_num_batched_tokens=16) as llm:
        results = generate(llm, random_prompts(23, 6), prompt_logprobs=1)
        unscored = generate(llm, random_prompts(19, 4, seed=1))
    assert errors_of(model, results).median() > 1e-2
    model.set_attn_implementation("fp8_cache")
    assert_matches(model, results + unscored)
    assert "has no use for" not in caplog.text


def test_cache_scales_that_cannot_be_used_are_named(tmp_path, caplog):
    save_family(tmp_path, "moonlight")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"model.layers.1.self_attn.k_scale": torch.tensor(0.5)}, tmp_path / "model.safetensors")
    with load(tmp_path, kv_cache_dtype="fp8"):
        assert "cache scales are not used in model.layers.1.self_attn" in caplog.text
    save_file(tensors | {"model.layers.1.self_attn.k_scale": torch.tensor(0.0)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"k_scale is 0\.0, which cannot scale"):
        load(tmp_path, kv_cache_dtype="fp8")


def test_a_flag_that_cannot_be_followed_is_refused():
    with pytest.raises(ConfigError, match="--quantization awq is not supported"):
        meta_model("Qwen3-8B", quantization="awq")
    with pytest.raises(ConfigError, match=r"already quantised \(mxfp4\)"):
        meta_model("gpt-oss-20b", quantization="fp8")


def test_missing_or_misshapen_scales_are_named(tmp_path):
    save(tmp_path, "compressed fp8 by channel")
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.self_attn.q_proj.weight_scale"
    for scales, problem in (({}, f"neither {name}"), ({name: torch.ones(5, 1)}, rf"{name} has the shape \[5, 1\]")):
        save_file({key: x.clone() for key, x in tensors.items() if key != name} | scales, tmp_path / "other")
        (tmp_path / "other").replace(tmp_path / "model.safetensors")
        with pytest.raises(ModelError, match=problem):
            load(tmp_path)
