"""Tiles of the decode attention in gpu/token_attention.py."""

from typing import Any, NamedTuple

from tokenloom.kernels.op import Platform, Tiling
from tokenloom.kernels.tiles.attention import decode_key, decode_workloads

WARP_KEYS = 16
_REGISTERS = 2**16  # of a multiprocessor


class TokenTile(NamedTuple):
    warps: int
    registers: int  # of a thread
    least_split: int  # keys

    @property
    def keys(self) -> int:
        return self.warps * WARP_KEYS

    @property
    def residents(self) -> int:
        """The programs that a multiprocessor has registers for."""
        return _REGISTERS // (32 * self.warps * self.registers)


def _tile(case: Any, warps: int) -> TokenTile:
    if case.head_size == 256 or case.heads > 8 * case.kv_heads:
        registers = 255
    else:
        registers = 168 if case.head_size == 128 else 128
    return TokenTile(warps, registers, least_split=128)


def _rule(platform: Platform, case: Any) -> TokenTile:
    """Large programs need fewer splits, and small ones hide each other's start and end."""
    large = _tile(case, 8)
    return large if case.tokens * case.kv_heads <= large.residents * platform.multiprocessors else _tile(case, 4)


TOKEN_TILING: Tiling[Any] = Tiling(
    rule=_rule,
    candidates=lambda platform, case: [_tile(case, warps) for warps in (2, 4, 8)],
    key=decode_key,
    workloads=decode_workloads,
)
