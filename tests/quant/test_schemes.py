"""Every scheme of packed or grouped weights, against transformers on the unpacked weights."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from tests.models.catalog import random_family
from tests.models.tiny import FAMILIES
from tests.moe.quantized import FP8, rounded, save_quantized
from tests.oracle import assert_matches, generate, load, random_model, random_prompts
from tests.quant.integer_writers import MATRICES, SIZES, by_name, gptq, under
from tests.quant.writers import GPTQ, SCHEMES, compressed, compressed_config, save_scheme
from tokenloom.cli.main import app
from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.core.options import engine_options
from tokenloom.kernels.matrix import NVFP4, Format, dequantize, quantize
from tokenloom.kernels.op import Platform
from tokenloom.kernels.registry import Registry
from tokenloom.layers.linear import Linear
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.loader import load_model
from tokenloom.loading.meta_model import MetaModel, site_for
from tokenloom.models.describe import describe_model
from tokenloom.moe.bank import Bank


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def saved(name):
        folder = tmp_path_factory.mktemp("scheme")
        return folder, save_scheme(folder, name)

    return saved


def meta_model(folder, **settings):
    options = engine_options(folder, **settings)
    return MetaModel(describe_model(ConfigFiles(options, config_only=True)), options, "cpu")


def rank_model(folder, rank=0, **settings):
    options = engine_options(folder, **settings)
    description = describe_model(ConfigFiles(options))
    return load_model(
        description, site_for(description, options, Registry(Platform()), torch.device("cpu"), rank), options
    )


def matrices(model):
    """Each linear layer's, and each layer's experts' as one stack, whichever banks they are in."""
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            found[name] = dequantize(module.matrix, torch.float32)
        elif isinstance(module, Bank):
            for part in ("up", "down"):
                key, stack = (
                    f"{name.rpartition('.')[0]}.{part}",
                    dequantize(getattr(module.experts, part), torch.float32),
                )
                found[key] = torch.cat([found[key], stack]) if key in found else stack
    return found


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def assert_runs_as(meant, folder, **settings):
    with load(folder, **settings) as llm:
        assert_matches(meant, generate(llm, random_prompts(20, 5), prompt_logprobs=1, max_tokens=2))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_stays_packed_is_sized_from_its_config_and_matches(saved, name, caplog):
    folder, meant = saved(name)
    assert_runs_as(meant, folder)
    assert "has no use for" not in caplog.text
    held, on_disk = size_of(rank_model(folder)), (folder / "model.safetensors").stat().st_size
    assert held == size_of(meta_model(folder).model)
    assert held < 1.25 * on_disk and held < 0.6 * size_of(meant)


@pytest.mark.parametrize("name", SCHEMES)
def test_the_later_of_two_and_three_ranks_hold_their_cuts_of_the_unpacked_weights(saved, name):
    folder, _ = saved(name)
    same_cuts = {"hf_overrides": {"quantization_config": SCHEMES[name][1]}}
    for ranks, rank in [(2, 1), (3, 1), (3, 2)]:
        model = rank_model(folder, rank, tensor_parallel_size=ranks)
        expected = rank_model(folder / "meant", rank, tensor_parallel_size=ranks, **same_cuts)
        torch.testing.assert_close(matrices(model), matrices(expected), rtol=1e-6, atol=0)
        assert size_of(model) < 0.6 * size_of(expected)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        pytest.param(name, ranks, marks=[] if (name, ranks) == ("compressed, mixed", 3) else pytest.mark.opt_in)
        for name in SCHEMES
        for ranks in (2, 3)
    ],
)
def test_a_scheme_matches_on_uneven_ranks(saved, name, ranks):
    folder, meant = saved(name)
    assert_runs_as(meant, folder, tensor_parallel_size=ranks)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe", "qwen3_next"])
def test_latent_and_hybrid_layers_take_packed_weights(tmp_path, family, caplog):
    """They read rows that begin inside a word of zero points, and what has no packed form is dequantised."""
    model_type, settings = FAMILIES[family]
    sizes = {"kv_lora_rank": 24, "q_lora_rank": 32, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 40}
    model = random_model(model_type, **settings | {name: size for name, size in sizes.items() if name in settings})
    write, group = compressed("pack-quantized", {"num_bits": 4, "group_size": 8, "symmetric": False})
    convert = by_name((r"_proj\w*\.weight$|mlp\.gate\.weight|embed_tokens", write))
    meant = save_quantized(model, tmp_path, convert, compressed_config("pack-quantized", group))
    with load(tmp_path) as llm:
        assert_matches(meant, generate(llm, random_prompts(20), prompt_logprobs=1, max_tokens=2), 3e-4)
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize(
    ("name", "file"), [("modelopt nvfp4", "hf_quant_config.json"), ("gptq", "quantize_config.json")]
)
def test_the_format_may_be_named_only_in_its_makers_own_file(saved, tmp_path, name, file):
    folder, meant = saved(name)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    shutil.copy(folder / "meant" / "config.json", tmp_path)
    excluded = SCHEMES[name][1].get("ignore")
    content = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": excluded}} if excluded else {"bits": 4}
    (tmp_path / file).write_text(json.dumps(content))
    assert size_of(meta_model(tmp_path).model) == size_of(meta_model(folder).model)
    assert_runs_as(meant, tmp_path)


def with_transform(*locations):
    applied = [{"targets": ["Linear"], "location": location} for location in locations]
    transforms = {"config_groups": {"R1": {"type": "hadamard", "apply": applied}}}
    return SCHEMES["compressed int4"][1] | {"transform_config": transforms}


def test_a_transform_that_is_fused_into_the_weights_needs_nothing_more(saved):
    folder, meant = saved("compressed int4")
    assert_runs_as(meant, folder, hf_overrides={"quantization_config": with_transform("weight_input", "weight_output")})


@pytest.mark.parametrize(
    ("rows", "config"),
    [
        (128, {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model": {"quant_algo": "FP8_BLOCK_SCALES"}}}),
        (None, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}),
    ],
    ids=["as in NVIDIA's MTP layers", "as Mistral's"],
)
def test_fp8_loads_with_bfloat16_scales_and_scales_of_activations(tmp_path, caplog, rows, config):
    def write(module, weight):
        values, scales, _ = rounded(weight, FP8, rows, rows)
        powers = scales.log2().ceil().exp2()  # which bfloat16 holds
        stored = {"weight": values, "weight_scale_inv": powers.bfloat16().squeeze(), "activation_scale": torch.ones(())}
        spread = torch.kron(powers, torch.ones(rows or len(weight), rows or weight.shape[1]))
        return under(module, stored), values.float() * spread[: len(weight), : weight.shape[1]]

    model = random_model("mistral", intermediate_size=160, num_hidden_layers=1)
    assert_runs_as(save_quantized(model, tmp_path, by_name((MATRICES, write)), config), tmp_path)
    assert "has no use for" not in caplog.text


def test_embeddings_may_have_a_format_of_their_own(tmp_path, caplog):
    """Gemma 4's small models have a second table, which is most of their weights."""
    (int4, of_linear), (int8, of_tables) = (
        compressed("pack-quantized", {"num_bits": bits, "group_size": 8}) for bits in (4, 8)
    )
    config = compressed_config("pack-quantized", of_linear, of_tables | {"targets": ["Embedding"]})
    model = random_family("gemma4_small", hidden_size_per_layer_input=8)
    meant = save_quantized(model, tmp_path, by_name(("embed_tokens", int8), (MATRICES, int4)), config)
    with load(tmp_path) as llm:
        assert_matches(meant, generate(llm, random_prompts(20), prompt_logprobs=1, max_tokens=2), 3e-4)
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("olmo2", SCHEMES["awq"][1] | {"modules_to_not_convert": ["model.layers.0.", ".mlp.", ".self_attn"]}),
        ("nemotron_h", SCHEMES["compressed int4"][1] | {"ignore": ["lm_head", r"re:model\.layers\."]}),
    ],
    ids=["with dots at their ends", "as transformers' modules"],
)
def test_plan_knows_the_names_of_what_is_left_out(tmp_path, family, config):
    random_family(family, hidden_size=96).save_pretrained(tmp_path)
    planned = meta_model(tmp_path, hf_overrides={"quantization_config": config})
    assert size_of(planned.model) == size_of(meta_model(tmp_path).model)


def test_a_gptq_zero_point_of_zero_is_read_back(tmp_path):
    model = random_model("llama", hidden_size=96, intermediate_size=64, num_hidden_layers=1)
    model.model.layers[0].mlp.down_proj.weight.data[3].abs_()[::32] = 0
    config = GPTQ | {"sym": False, "group_size": 32}
    assert_runs_as(save_quantized(model, tmp_path, by_name((MATRICES, gptq(4, 32, False))), config), tmp_path)


def test_int4_at_load_rounds_to_nearest_in_groups_of_128_in_every_layout(tmp_path):
    def to_nearest(module, weight):
        groups = []
        for group in weight.split(128, 1):
            low, high = group.amin(1, True).clamp(max=0), group.amax(1, True).clamp(min=0)
            scale = (high - low) / 15
            zero = (-low / scale).round()
            groups.append((((group / scale).round() + zero).clamp(0, 15) - zero) * scale)
        return {}, torch.cat(groups, 1)

    model = random_model("glm4_moe", **SIZES | {"hidden_size": 160})
    assert_runs_as(
        save_quantized(model, tmp_path, by_name((MATRICES, to_nearest)), None), tmp_path, quantization="int4"
    )
    same_cuts = {"hf_overrides": {"quantization_config": GPTQ}}
    for rank in range(3):
        own = rank_model(tmp_path, rank, tensor_parallel_size=3, quantization="int4")
        expected = rank_model(tmp_path / "meant", rank, tensor_parallel_size=3, **same_cuts)
        torch.testing.assert_close(matrices(own), matrices(expected))


@pytest.mark.parametrize(
    "format", [Format("int4", 1, 64), Format("int4", 1, 64, True), Format("int8", 1, 64, True), NVFP4], ids=str
)
def test_dummy_weights_keep_their_values_in_a_device_format(format):
    weight = torch.randn(2, 16, 96, generator=torch.Generator().manual_seed(0)) * 0.02
    error = (dequantize(quantize(weight, format), torch.float32) - weight).norm() / weight.norm()
    assert error < (0.01 if format.kind == "int8" else 0.12)


@pytest.mark.parametrize("name", ["awq", "gptq v2, mixed", "modelopt nvfp4", "compressed int8 with zero points"])
def test_on_a_gpu_packed_weights_have_a_kernel_at_every_size(name):
    overrides = {"quantization_config": SCHEMES[name][1], "num_hidden_layers": 1}
    options = engine_options("Qwen3-30B-A3B", hf_overrides=overrides)
    kernels = Registry(Platform("cuda", (8, 0), has_triton=True, multiprocessors=108))
    model = MetaModel(describe_model(ConfigFiles(options, config_only=True)), options, "cuda", kernels=kernels).model
    used = [
        (op.name, chosen.choices[bucket].kernel.name)
        for (op, case), chosen in kernels.bound.items()
        if getattr(case, "format", None) and op.name in ("quantized_linear", "grouped_linear", "token_experts")
        if not getattr(case, "quantized_inputs", False)
        for bucket in ([0] if op.name == "token_experts" else chosen.used)
    ]
    assert used and [op for op, kernel in used if kernel == "torch"] == []
    for matrix in (module.matrix for module in model.modules() if isinstance(module, Linear)):
        if matrix.format and matrix.format.kind == "int4":  # or every launch would first copy them
            assert matrix.scales.mT.is_contiguous() and (matrix.zeros is None or matrix.zeros.mT.is_contiguous())


def compressed_with(**weights):
    config = SCHEMES["compressed int4"][1]
    [group] = config["config_groups"].values()
    return config | {"config_groups": {"group_0": group | {"weights": group["weights"] | weights}}}


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (GPTQ | {"desc_act": True}, r"activation order \(desc_act\).*Take a release without it"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"desc_act": True}}}, "activation order"),
        (compressed_with(actorder="group"), "activation order.*Take a release without it"),
        (with_transform("weight_input", "input"), "transforms of activations"),
        (SCHEMES["autoround"][1] | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (GPTQ | {"spinquant_config": {"r4": True}}, "spinquant_config"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes'.*--quantization fp8, int8 or int4"),
        ({"load_in_8bit": True}, "'bitsandbytes'"),
        ({"group_size": 64, "bits": 4, "mode": "affine"}, "'mlx'.*AWQ"),
        ({"quant_method": "gguf"}, "'gguf'.*AWQ"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt NVFP4_AWQ"),
        (GPTQ | {"bits": 3}, "GPTQ with 3 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "packed as marlin"),
        (compressed_with(num_bits=2), "2 bits"),
        (compressed_with(type="float", num_bits=6), "float6"),
        (compressed_with(group_size=None), "not valid: it lacks 'group_size'"),
        (GPTQ | {"group_size": "128"}, "not valid: 4 bits in groups of '128'"),
        (GPTQ | {"group_size": 0}, "not valid"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not valid"),
        ({"quant_method": "gptq"}, "not valid: it lacks 'bits'"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "it lacks 'quantized_layers'"),
        ({"quant_method": "compressed-tensors"}, "it lacks 'config_groups'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "not valid"),
        ({"bits": 4}, "it lacks 'quant_method'"),
        ("awq", "not valid"),
    ],
)
def test_a_config_is_refused_by_name_with_no_weights_at_hand(config, said):
    with pytest.raises(ModelError, match=said) as refusal:
        meta_model("Qwen3-8B", hf_overrides={"quantization_config": config, "num_hidden_layers": 1})
    assert "\n" not in str(refusal.value)


def test_spellings_and_flags_that_change_nothing_are_accepted(saved):
    def format_of(config, **settings):
        overrides = {"quantization_config": config, "num_hidden_layers": 1}
        return (
            meta_model("Qwen3-8B", hf_overrides=overrides, **settings).model.model.layers[0].mlp.down_proj.matrix.format
        )

    assert format_of({"quant_method": "fp8", "fmt": "float8_e4m3fn"}) == Format("fp8")
    assert format_of(GPTQ | {"desc_act": True, "group_size": -1}, quantization="gptq_marlin") == Format("int4")
    assert format_of(compressed_with(actorder="weight")) == Format("int4", 1, 128)
    assert format_of({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}) is None
    with pytest.raises(ConfigError, match=r"already quantised \(int4\)"):
        format_of(GPTQ, quantization="awq")


DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("name", "key", "damage", "said"),
    [
        ("gptq", "g_idx", lambda x: x.flip(0), "g_idx shows activation order"),
        ("gptq", "qzeros", lambda x: x + 3, "qzeros holds zero points, but the config says"),
        ("awq", "scales", lambda x: x.repeat(2, 1), r"scales has the shape \[6, 128\]"),
        ("awq", "qweight", lambda x: x.long(), "qweight is stored as int64"),
        ("awq", "qzeros", None, "lacks the tensor .*qzeros"),
        ("compressed int4", "weight_scale", lambda x: x.repeat(1, 4), r"weight_scale has the shape \[128, 12\]"),
        ("compressed int4 with zero points", "weight_zero_point", None, "lacks the tensor .*weight_zero_point"),
        ("modelopt nvfp4", "weight_scale_2", None, "lacks the tensor .*weight_scale_2"),
    ],
)
def test_a_tensor_that_disagrees_with_its_config_is_named(saved, tmp_path, name, key, damage, said):
    shutil.copy(saved(name)[0] / "config.json", tmp_path)
    tensors = load_file(saved(name)[0] / "model.safetensors")
    tensor = tensors.pop(f"{DOWN}.{key}")
    save_file(tensors | ({f"{DOWN}.{key}": damage(tensor)} if damage else {}), tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=said):
        rank_model(tmp_path)


def test_zero_points_are_not_passed_over_where_the_config_denies_them(saved):
    config = compressed_with(group_size=32)
    with pytest.raises(ModelError, match="weight_zero_point, but its config says that the weights are symmetric"):
        rank_model(saved("compressed int4 with zero points")[0], hf_overrides={"quantization_config": config})


@pytest.mark.parametrize(
    ("config", "bits"),
    [(GPTQ, 4 + 16 / 128), (SCHEMES["awq"][1], 4 + 24 / 128), (SCHEMES["compressed nvfp4"][1], 4 + 8 / 16)],
)
def test_plan_sizes_a_real_shape_by_the_bits_of_its_format(config, bits):
    def weight_bytes(config):
        overrides = json.dumps({"quantization_config": config})
        result = CliRunner().invoke(app, ["plan", "Qwen3-8B", "--hf-overrides", overrides, "--json"])
        return json.loads(result.stdout)["ranks"][0]["weight_bytes"]

    in_blocks = 36 * 4096 * (6144 + 4096 + 3 * 12288)
    assert weight_bytes(None) - weight_bytes(config) == pytest.approx(in_blocks * (16 - bits) / 8, rel=1e-3)
