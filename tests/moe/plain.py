"""The oracle: a loop over tokens and experts, in float64 and plain Python."""

import math

import torch
import torch.nn.functional as F

ROUTINGS = [
    {},
    {"renormalize": True, "routed_scaling_factor": 2.5},
    {"routing_method": "sigmoid"},
    {"group_count": 5, "k_group": 2},
    {"routing_method": "sigmoid", "group_count": 2, "k_group": 1, "group_select_mode": 1},
    {"routing_method": "sigmoid", "group_count": 5, "k_group": 3, "group_select_mode": 1, "corrected": True},
    {"corrected": True, "renormalize": True},
]
EXPERTS, TOP_K, HIDDEN, WIDTH = 10, 3, 24, 20


def choose(logits, top_k, routing_method="softmax", renormalize=False, group_count=1, k_group=1, **settings):
    """One token's experts and their weights."""
    powers = [math.exp(logit) for logit in logits.tolist()]
    scores = [power / (sum(powers) if routing_method == "softmax" else 1 + power) for power in powers]
    bias = settings.get("e_score_correction_bias")
    merit = scores if bias is None else [score + float(shift) for score, shift in zip(scores, bias, strict=True)]
    size, best = len(scores) // group_count, 1 + settings.get("group_select_mode", 0)
    groups = [range(first, first + size) for first in range(0, len(scores), size)]
    groups.sort(key=lambda group: -sum(sorted(merit[expert] for expert in group)[-best:]))
    chosen = sorted((expert for group in groups[:k_group] for expert in group), key=lambda e: -merit[e])[:top_k]
    total = sum(scores[expert] for expert in chosen) if renormalize or routing_method == "sigmoid" else 1
    return {expert: scores[expert] / total * settings.get("routed_scaling_factor", 1) for expert in chosen}


def to_int8(x, dim=-1):
    scale = x.abs().amax(dim, keepdim=True) / 127
    return (x / scale).round(), scale


def plain_moe(hidden_states, router_logits, num_experts, top_k, w13_weight, w2_weight, slices=None, **settings):
    """With weight scales, activations are rounded to int8 for each token, and for each of the `slices` of I."""

    def project(x, name, weight, expert, rows=slice(None)):
        scale = settings.get(f"{name}_weight_scale")
        if scale is None:
            return x[rows] @ weight[expert, rows].double()
        return torch.mul(*to_int8(x[rows])) @ weight[expert, rows].double() * scale[expert]

    def bias(name, expert):
        return 0 if settings.get(f"{name}_bias") is None else settings[f"{name}_bias"][expert]

    rows = hidden_states.flatten(0, -2).double()
    out = torch.zeros_like(rows)
    for x, logits, y in zip(rows, router_logits.flatten(0, -2), out, strict=True):
        for expert, weight in choose(logits, top_k, **settings).items():
            gate, up = (project(x, "w13", w13_weight, expert) + bias("w13", expert)).chunk(2)
            parts = [project(F.silu(gate) * up, "w2", w2_weight, expert, part) for part in slices or [slice(None)]]
            y += weight * (sum(parts) + bias("w2", expert))
    return out.view(hidden_states.shape).to(hidden_states.dtype)


def arguments(*tokens, seed=0, corrected=False, int8=False, **settings):
    """Keywords for `fused_moe` on one rank."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, std=1.0):
        return torch.randn(shape, generator=generator) * std

    given = {
        "w13_weight": normal(EXPERTS, HIDDEN, 2 * WIDTH, std=HIDDEN**-0.5),
        "w2_weight": normal(EXPERTS, WIDTH, HIDDEN, std=WIDTH**-0.5),
        "w13_bias": normal(EXPERTS, 2 * WIDTH),
        "w2_bias": normal(EXPERTS, HIDDEN),
        "hidden_states": normal(*tokens, HIDDEN),
        "router_logits": normal(*tokens, EXPERTS, std=2.0),
        "e_score_correction_bias": normal(EXPERTS, std=0.3) if corrected else None,
    }
    for name in ("w13_weight", "w2_weight") if int8 else ():
        values, scale = to_int8(given[name], dim=1)
        given |= {name: values.to(torch.int8), f"{name}_scale": scale[:, 0]}
    return {"num_experts": EXPERTS, "top_k": TOP_K} | given | settings
