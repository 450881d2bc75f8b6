"""Piecewise CUDA graphs, for steps with a few prompt tokens: launching their kernels one by one takes several times as
long as running them."""

from bisect import bisect_left
from functools import partial

import torch
from torch import Tensor

from tokenloom.kernels.batch import Batch, SplitPoint
from tokenloom.parallel.executor import Executor
from tokenloom.runner.cuda_graphs import GraphCapture

_SIZES = (16, 32, 64, 128, 256, 384, 512)  # beyond these, padding can cost a large model more than launches do


def piecewise_sizes(executor: Executor, max_num_batched_tokens: int) -> list[int]:
    """The token counts to capture. Data-parallel groups get none, since all would be padded to the longest."""
    if executor.plan.layout.data_parallel > 1 or not executor.runs_in_piecewise_graphs:
        return []
    return sorted({min(size, max_num_batched_tokens) for size in _SIZES})


class PiecewiseSteps:
    """A step is padded to one of a few sizes and replayed. Only attention is launched eagerly, between the pieces."""

    def __init__(self, executor: Executor, sizes: list[int], graphs: GraphCapture, device: torch.device) -> None:
        self.max_tokens = sizes[-1]
        self._sizes = sizes
        self._token_ids = torch.zeros(self.max_tokens, dtype=torch.int32, device=device)
        self._token_mask = torch.zeros_like(self._token_ids, dtype=torch.bool)
        self._indices = torch.arange(self.max_tokens, device=device)

        def padded_body(size: int, split_point: SplitPoint) -> tuple[Tensor, list[Tensor]]:
            batch = Batch(self._token_ids[:size], (), (), [size], self._token_mask[:size], split_point=split_point)
            return executor.body(batch)

        self._replays = {size: graphs.capture_piecewise(partial(padded_body, size)) for size in reversed(sizes)}

    def body(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """As `Executor.body`."""
        tokens = len(batch.token_ids)
        self._token_ids[:tokens] = batch.token_ids
        torch.lt(self._indices, tokens, out=self._token_mask)
        hidden, aux = self._replays[self._sizes[bisect_left(self._sizes, tokens)]](batch)
        return hidden[:tokens], [states[:tokens] for states in aux]
