"""A limit counts only the experts that were really hit: a router that favours a few reads fewer bytes."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from tokenloom.kernels.op import Cost
from tokenloom.kernels.registry import TOKEN_BUCKETS
from tokenloom.layers.base import StepSize
from tokenloom.moe.layer import MoE
from tokenloom.session.session import Session
from tokenloom.workers.local import LocalEngine


class ExpertsHit:
    """Reads the tallies that MoE layers keep on the device, one for each power of two of tokens."""

    def __init__(self, layers: Sequence[MoE]) -> None:
        self._layers = layers

    @classmethod
    def of(cls, session: Session) -> "ExpertsHit | None":
        """None for a dense model, and where the layers are in other processes."""
        if not isinstance(session.engine, LocalEngine):
            return None
        layers = [layer for layer in session.engine.engine.runner.model.modules() if isinstance(layer, MoE)]
        return cls(layers) if layers else None

    @torch.inference_mode()
    def count_from_now(self, cost: Callable[[StepSize], Cost]) -> Callable[[StepSize], Cost]:
        """`cost`, with the experts that the steps from now until it is called will have hit."""
        for layer in self._layers:
            layer.forget_hits()
        return lambda work: cost(replace(work, share_hit=self.share(work.rows)))

    def share(self, tokens: int) -> float | None:
        """An ideal step may be larger than any real one; it then hits at least what the largest did."""
        for size in [tokens, *(size for size in reversed(TOKEN_BUCKETS) if size < tokens)]:
            shares = [share for layer in self._layers if (share := layer.share_hit(size)) is not None]
            if shares:
                return statistics.mean(shares)
        return None
