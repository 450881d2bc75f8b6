"""Rotary position embeddings, and the ways in which configs stretch them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.kernels.ops.attention import rotary_table
from tokenloom.layers.base import Site

_IDENTITY_SIZE = 16


def shared_rotary_table(site: Site, size: int, rope: Mapping[str, Any]) -> Tensor:
    """The table for a config's `rope_parameters`, made once for all layers."""
    if size < 2 or size % 2:
        raise ModelError(f"The config rotates {size} channels of each head; that must be even, and at least 2.")
    key = ("rotary", size, repr(rope))
    if key not in site.shared:
        frequencies, gain = _frequencies(size, rope, site.max_model_len or site.max_positions)
        if site.device.type == "meta":  # arithmetic there is slow to import, and only the size matters
            site.shared[key] = torch.empty(site.max_positions, 2, size, device=site.device)
        else:
            angles = torch.arange(site.max_positions, device=site.device)[:, None] * frequencies.to(site.device)
            site.shared[key] = rotary_table(angles.cos() * gain, angles.sin() * gain)
    return site.shared[key]


def identity_rotary_table(site: Site, head_size: int) -> Tensor:
    """For a layer without rotary positions: a narrow table that turns nothing, so that the same kernels serve it."""
    still = {"rope_type": "proportional", "rope_theta": 1.0, "partial_rotary_factor": 0.0}
    return shared_rotary_table(site, min(_IDENTITY_SIZE, head_size // 2 * 2), still)


def rotary_rows(table: Tensor, positions: Tensor) -> Tensor:
    """The table's row for each token, by its position, or by one for each pair of channels: [tokens, pairs]."""
    if positions.ndim == 1:
        return table.index_select(0, positions)
    return table.gather(0, positions.repeat(1, 2)[:, None].expand(-1, 2, -1))


def _frequencies(size: int, rope: Mapping[str, Any], context: int) -> tuple[Tensor, float]:
    """Radians a position for each pair of channels, and a gain on the result."""
    plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
    match rope.get("rope_type", "default"):
        case "default" | "dynamic":  # dynamic changes nothing up to max_position_embeddings, where the context ends
            return plain, 1.0
        case "linear":
            return plain / rope["factor"], 1.0
        case "llama3":
            turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
            kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
            return torch.lerp(plain / rope["factor"], plain, kept.clamp(0, 1)), 1.0
        case "yarn":
            return torch.lerp(plain, plain / rope["factor"], _yarn_ramp(size, rope)), _yarn_gain(rope)
        case "longrope":
            # One table serves all requests, so the engine's context chooses, where transformers goes by each sequence.
            is_long = context > rope["original_max_position_embeddings"]
            factors = rope["long_factor" if is_long else "short_factor"]
            if len(factors) != len(plain):
                raise ModelError(f"longrope has {len(factors)} factors for {len(plain)} pairs of channels.")
            return plain / torch.tensor(factors, dtype=torch.float32), _longrope_gain(rope)
        case "proportional":  # the slowest pairs stand still
            plain[int(rope.get("partial_rotary_factor", 1.0) * size // 2) :] = 0
            return plain / rope.get("factor", 1.0), 1.0
        case other:
            known = "default, linear, dynamic, llama3, yarn, longrope and proportional"
            raise ModelError(f"rope_type {other!r} is not supported; {known} are.")


def _longrope_gain(rope: Mapping[str, Any]) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    return math.sqrt(1 + math.log(max(rope["factor"], 1.0), rope["original_max_position_embeddings"]))


def _yarn_ramp(size: int, rope: Mapping[str, Any]) -> Tensor:
    """0 for pairs that turn often within the trained context, rising to 1 for those that hardly turn."""

    def pair_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return size / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return ((torch.arange(size // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1.0 + 0.1 * strength * math.log(max(factor, 1.0))


def _yarn_gain(rope: Mapping[str, Any]) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_magnitude(rope["factor"], rope["mscale"]) / yarn_magnitude(rope["factor"], rope["mscale_all_dim"])
    return yarn_magnitude(rope["factor"])
