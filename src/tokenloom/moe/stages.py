"""What passes between the stages of the pipeline. A pair is one of a token's choices of expert."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom.kernels.matrix import Matrix


@dataclass(frozen=True)
class Prepared:
    """Tokens as flat rows; if they are quantised, each with its scales."""

    rows: Matrix


@dataclass(frozen=True)
class Routed:
    weights: Tensor  # [tokens, choices] float32
    ids: Tensor  # [tokens, choices] int32; this rank computes those that are among its experts


@dataclass(frozen=True)
class Dispatched:
    tokens: Prepared
    routes: Routed
    order: Tensor  # [pairs] int32: the pairs, sorted by expert
    counts: Tensor  # [experts] int32


@dataclass(frozen=True)
class Computed:
    routes: Routed
    rows: Tensor  # [pairs, hidden]; those of other ranks' experts are never written or read
