"""Mixture of experts: prepare, route, dispatch, experts, combine, finalize."""

from tokenloom.moe.function import fused_moe

__all__ = ["fused_moe"]
