"""Writers of GPTQ's and AWQ's layouts. Each converts a tensor to what is stored, and what that stands for."""

import re

import torch

from tests.moe.tiny import FAMILIES

MATRICES = r"layers\..*_proj\.weight$"
HEAD_TOO = MATRICES + r"|lm_head"
# A dense layer, then routed and shared experts. Three groups of 128 go unevenly to two ranks, and the heads of three
# ranks begin inside such groups.
SIZES = FAMILIES["glm4_moe"] | {
    "vocab_size": 160,
    "hidden_size": 128,
    "intermediate_size": 384,
    "moe_intermediate_size": 384,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
}


def by_name(*rules):
    """Each rule is a pattern and a writer, which gets a module's name and its weight."""

    def convert(name, tensor):
        write = next((write for pattern, write in rules if re.search(pattern, name)), None)
        return ({name: tensor}, tensor) if write is None else write(name.removesuffix(".weight"), tensor)

    return convert


def under(module, tensors):
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def integer_codes(weight, bits, group, symmetric):
    """Unsigned codes [N, K], float16 scales and zero points [N, K / G], and what they stand for."""
    groups, top = weight.unflatten(1, (-1, weight.shape[1] if group == -1 else group)), 2**bits - 1
    low, high = (-groups.abs().amax(2), groups.abs().amax(2)) if symmetric else (groups.amin(2), groups.amax(2))
    scales = ((high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return codes.flatten(1).long(), scales, zeros.long(), ((codes - zeros[..., None]) * scales[..., None]).flatten(1)


def words(codes, bits, order=None):
    """Packed along the last dimension. Place i of a word holds the code `order[i]` of its run."""
    runs = codes.unflatten(-1, (-1, 32 // bits))
    return sum(runs[..., at] << bits * place for place, at in enumerate(order or range(32 // bits))).to(torch.int32)


def gptq(bits, group, symmetric, less=1):
    def write(module, weight):
        codes, scales, zeros, meant = integer_codes(weight, bits, group, symmetric)
        order = torch.arange(weight.shape[1], dtype=torch.int32) // (weight.shape[1] // scales.shape[1])
        stored = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - less, bits), "scales": scales.T}
        return under(module, stored | {"g_idx": order}), meant

    return write


def awq(group):
    def write(module, weight):
        codes, scales, zeros, meant = integer_codes(weight, 4, group, symmetric=False)
        qweight, qzeros = (words(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
        return under(module, {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}), meant

    return write
