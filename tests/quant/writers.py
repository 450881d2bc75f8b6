"""A checkpoint in each scheme of packed or grouped weights.

compressed-tensors' are its own package's. The others follow their makers' layouts; test_makers.py has those packages.
"""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.moe.quantized import FP8, in_8_bits, save_quantized
from tests.oracle import random_model
from tests.quant.integer_writers import HEAD_TOO, MATRICES, SIZES, awq, by_name, gptq, under


def compressed(packing, weights):
    """The writer, and its group of the config."""
    weights = preset_name_to_scheme(weights, []).weights if isinstance(weights, str) else QuantizationArgs(**weights)
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=weights),
        BaseCompressor.get_value_from_registry(packing),
    )

    def write(module, weight):
        groups = weight.unflatten(1, (-1, weights.group_size or weight.shape[1]))
        state = {"weight": weight}
        if weights.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            groups.amin(2), groups.amax(2), weights, state.get("weight_global_scale")
        )
        stored = compressor.compress(state, scheme)
        meant = compressor.decompress(stored, scheme)["weight"]
        if weights.strategy == "tensor_group":  # which `decompress` rounds to bfloat16
            scales = (stored["weight_scale"].float() / stored["weight_global_scale"]).repeat_interleave(16, 1)
            exact = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32) * scales
            torch.testing.assert_close(meant.float(), exact, rtol=2**-6, atol=0)
            meant = exact
        return under(module, stored), meant.float()

    return write, {"targets": ["Linear"], "format": packing, "weights": weights.model_dump(mode="json")}


def compressed_config(packing, *groups, ignore=("lm_head",)):
    groups = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups, "ignore": list(ignore)}


def all_compressed(packing, weights):
    write, group = compressed(packing, weights)
    return by_name((MATRICES, write)), compressed_config(packing, group)


def modelopt_nvfp4(module, weight):
    stored, meant = compressed("nvfp4-pack-quantized", "NVFP4A16")[0](module, weight)
    codes, scales, divisor = (stored[f"{module}.weight_{part}"] for part in ("packed", "scale", "global_scale"))
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": 1 / divisor[0], "input_scale": torch.ones(())}
    return under(module, tensors), meant


def modelopt_fp8(module, weight):
    stored, meant = in_8_bits(FP8, None, None)("layers.0.q_proj.weight", weight)
    values, scale = stored.values()
    return under(module, {"weight": values, "weight_scale": scale[0], "input_scale": torch.ones(())}), meant


def mixed_compressed():
    """The class's group comes first in the config, and still counts last."""
    (int4, first), (nvfp4, second), (fp8, third) = (
        compressed("pack-quantized", "W4A16_ASYM"),
        compressed("nvfp4-pack-quantized", "NVFP4A16"),
        compressed("float-quantized", "FP8_DYNAMIC"),
    )
    groups = first, second | {"targets": [r"re:.*\.experts\..*", "lm_head"]}, third | {"targets": ["re:.*self_attn"]}
    convert = by_name((r"\.experts\.|lm_head", nvfp4), (r"self_attn.*_proj\.weight", fp8), (MATRICES, int4))
    return convert, compressed_config("mixed-precision", *groups, ignore=())


INT4_IN_32 = {"num_bits": 4, "group_size": 32, "symmetric": False}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, "data_type": "int"}
MIXED_LAYERS = {
    **{f"model.layers.{at}.self_attn.{part}_proj": {"quant_algo": "FP8"} for at in (0, 1) for part in "qkvo"},
    **dict.fromkeys(("model.layers.1.mlp.experts", "lm_head"), {"quant_algo": "W4A16_NVFP4", "group_size": 16}),  # noqa: RUF024
}

# By name: how to convert, and the config.
SCHEMES = {
    "compressed int4": all_compressed("pack-quantized", "W4A16"),
    "compressed int4 with zero points": all_compressed("pack-quantized", INT4_IN_32),
    "compressed int4 by channel": all_compressed("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    "compressed int4 unpacked": all_compressed("int-quantized", "W4A8"),
    "compressed int8": all_compressed("pack-quantized", {"num_bits": 8, "group_size": 128}),
    "compressed int8 with zero points": all_compressed("pack-quantized", INT4_IN_32 | {"num_bits": 8}),
    "compressed int8 unpacked": all_compressed("int-quantized", {"strategy": "channel", "symmetric": False}),
    "compressed nvfp4": all_compressed("nvfp4-pack-quantized", "NVFP4A16"),
    "compressed mxfp4": all_compressed("mxfp4-pack-quantized", "MXFP4A16"),
    "compressed mxfp8": all_compressed("mxfp8-quantized", "MXFP8A16"),
    "compressed, mixed": mixed_compressed(),
    "awq": (by_name((MATRICES, awq(128))), {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}),
    "gptq": (by_name((MATRICES, gptq(4, 128, True))), GPTQ),
    "gptq with zero points and the head": (
        by_name((HEAD_TOO, gptq(4, 32, False))),
        GPTQ | {"group_size": 32, "sym": False, "lm_head": True},
    ),
    "gptq v2, mixed": (
        by_name(
            ("shared_experts", None),
            (r"self_attn.*proj\.weight", gptq(8, -1, False, 0)),
            (MATRICES, gptq(4, 128, False, 0)),
        ),
        GPTQ
        | {"sym": False, "checkpoint_format": "gptq_v2"}
        | {"dynamic": {"-:.*shared_experts": {}, "+:.*self_attn": {"bits": 8, "group_size": -1}}},
    ),
    "autoround, mixed": (
        by_name((r"0\.mlp\.down_proj", None), (r"o_proj\.weight", gptq(8, 32, False)), (MATRICES, gptq(4, 32, False))),
        AUTO_ROUND
        | {"packing_format": "auto_round:auto_gptq"}
        | {"extra_config": {"model.layers.0.mlp.down_proj": {"bits": 16}, ".*o_proj.*": {"bits": 8}}},
    ),
    "autoround": (by_name((MATRICES, gptq(4, 32, False, 0))), AUTO_ROUND | {"packing_format": "auto_round"}),
    "autoround as awq": (by_name((MATRICES, awq(32))), AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
    "modelopt fp8": (by_name((MATRICES, modelopt_fp8)), {"quant_algo": "FP8", "ignore": ["lm_head"]}),
    "modelopt nvfp4": (
        by_name((r"layers\.0\.self_attn", None), (MATRICES, modelopt_nvfp4)),
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.0.self_attn*"]},
    ),
    "modelopt, mixed": (
        by_name((r"\.experts\.|lm_head", modelopt_nvfp4), (r"self_attn.*_proj\.weight", modelopt_fp8)),
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_LAYERS},
    ),
}


def save_scheme(folder, name):
    """Returns transformers' model of the unpacked weights, which is also saved in the subfolder `meant`."""
    return save_quantized(random_model("glm4_moe", **SIZES), folder, *SCHEMES[name])
