"""Writes checkpoints in the published quantised formats. It shares no code with the engine."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.moe.tiny import FAMILIES, following_its_limit
from tests.oracle import random_model

FP8, INT8 = torch.float8_e4m3fn, torch.int8
_MATRIX = re.compile(r"layers\..*(_proj|\.w\d|_linear)\.weight$")


def compressed_tensors(number, strategy, **weights):
    weights = {"num_bits": 8, "type": number, "symmetric": True, "strategy": strategy} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": f"{number}-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def rounded(weight, dtype, rows, columns):
    """The values, the scales, and what they stand for. Blocks of None span the matrix."""
    if weight.ndim == 3:
        return [
            torch.stack(parts) for parts in zip(*(rounded(one, dtype, rows, columns) for one in weight), strict=True)
        ]
    blocks = [band.split(columns or weight.shape[1], 1) for band in weight.split(rows or len(weight))]
    scales = torch.tensor([[block.abs().max() / (448 if dtype == FP8 else 127) for block in band] for band in blocks])
    spread = torch.kron(scales, torch.ones(blocks[0][0].shape))[: len(weight), : weight.shape[1]]
    values = (weight / spread if dtype == FP8 else (weight / spread).round()).to(dtype)
    return values, scales, values.float() * spread


def in_8_bits(dtype, rows, columns, scale_name="_scale", kept="^$"):
    def convert(name, tensor):
        if not _MATRIX.search(name) or re.search(kept, name):
            return {name: tensor}, tensor
        values, scales, meant = rounded(tensor, dtype, rows, columns)
        return {name: values, name + scale_name: scales if rows else scales[0]}, meant

    return convert


def in_mxfp4(name, tensor):
    """Random nibbles and exponents; transformers says what they stand for."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}, tensor
    experts, inputs, outputs = tensor.shape
    generator = torch.Generator().manual_seed(len(name))
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
    least = 127 - (8 * inputs).bit_length() // 2 - 1
    scales = torch.randint(least, least + 3, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
    meant = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, meant


def save_quantized(model, folder, convert, config):
    """Saves the model converted, or as it is without a config, and returns transformers' model of what that means."""
    model.save_pretrained(folder)
    converted = {name: convert(name, tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    model.config.save_pretrained(folder / "meant")
    meant = {name: tensor.contiguous() for name, (_, tensor) in converted.items()}
    save_file(meant, folder / "meant" / "model.safetensors", {"format": "pt"})
    if config is not None:
        stored = {name: tensor.contiguous() for tensors, _ in converted.values() for name, tensor in tensors.items()}
        save_file(stored, folder / "model.safetensors")
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "meant", dtype=torch.float32, attn_implementation="eager"
    )
    return following_its_limit(reference)


BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
IN_BLOCKS = in_8_bits(FP8, 128, 128, "_scale_inv")
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
# Three blocks of channels; a short last block of hidden; and heads whose cuts fall inside blocks.
WIDE = {"hidden_size": 160, "intermediate_size": 384, "moe_intermediate_size": 384, "head_dim": 48}
GPT_OSS = {"hidden_size": 64, "intermediate_size": 96}

CHECKPOINTS = {
    "fp8 in blocks": ("qwen3_moe", WIDE, IN_BLOCKS, BLOCK_FP8),
    "fp8 in blocks, shared experts": ("glm4_moe", WIDE | {"moe_intermediate_size": 192}, IN_BLOCKS, BLOCK_FP8),
    "fp8 by tensor": ("mixtral", {}, in_8_bits(FP8, None, None), {"quant_method": "fp8"}),
    "compressed fp8 by channel": ("qwen3_moe", {}, in_8_bits(FP8, 1, None), compressed_tensors("float", "channel")),
    "compressed fp8 by tensor": ("llama", {}, in_8_bits(FP8, None, None), compressed_tensors("float", "tensor")),
    "compressed fp8 in blocks": (
        "granitemoe",
        {},
        in_8_bits(FP8, 16, 32),
        compressed_tensors("float", "block", block_structure=[16, 32]),
    ),
    "compressed int8, some modules ignored": (
        "glm4_moe",
        {},
        in_8_bits(INT8, 1, None, kept=r"shared_experts|layers\.0\.self_attn\.k_proj"),
        compressed_tensors("int", "channel")
        | {"ignore": ["lm_head", "re:.*shared_experts.*", "model.layers.0.self_attn.k_proj"]},
    ),
    "mxfp4": ("gpt_oss", GPT_OSS, in_mxfp4, MXFP4),
}


def save(folder, name):
    family, sizes, convert, config = CHECKPOINTS[name]
    return save_quantized(random_model(family, **FAMILIES.get(family, {}) | sizes), folder, convert, config)
