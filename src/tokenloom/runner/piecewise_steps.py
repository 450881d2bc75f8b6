"""Piecewise CUDA graphs, for steps with a few prompt tokens: launching their kernels one by one takes several times as
long as running them."""

from bisect import bisect_left
from functools import partial

import torch
from torch import Tensor

from tokenloom.kernels.batch import Batch, SplitPoint
from tokenloom.parallel.executor import Executor
from tokenloom.runner.cuda_graphs import GraphCapture
from tokenloom.scheduler.step_plan import StepShape

_SIZES = (16, 32, 64, 128, 256, 384, 512)  # beyond these, padding can cost a large model more than launches do


def piecewise_sizes(executor: Executor, max_num_batched_tokens: int) -> list[int]:
    """The token counts to capture."""
    if not executor.runs_in_piecewise_graphs:
        return []
    return sorted({min(size, max_num_batched_tokens) for size in _SIZES})


class PiecewiseSteps:
    """A step is padded to one of a few sizes and replayed. Only attention is launched eagerly, between the pieces.

    Data-parallel groups that share collectives all take the size that the longest of them needs.
    """

    def __init__(self, executor: Executor, sizes: list[int], graphs: GraphCapture, device: torch.device) -> None:
        self.max_tokens = sizes[-1]
        self._sizes = sizes
        self._token_ids = torch.zeros(self.max_tokens, dtype=torch.int32, device=device)
        groups = executor.plan.layout.data_parallel
        self._token_mask = torch.zeros(groups * self.max_tokens, dtype=torch.bool, device=device)
        self._indices = torch.arange(self.max_tokens, device=device)

        def padded_body(size: int, split_point: SplitPoint) -> tuple[Tensor, list[Tensor]]:
            mask = self._token_mask[: groups * size]
            return executor.body(Batch(self._token_ids[:size], (), (), [size] * groups, mask, split_point=split_point))

        self._replays = {size: graphs.capture_piecewise(partial(padded_body, size)) for size in reversed(sizes)}

    def takes(self, shape: StepShape) -> bool:
        return not shape.is_eager and max(shape.group_tokens) <= self.max_tokens

    def body(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """As `Executor.body`."""
        tokens, size = len(batch.token_ids), self._sizes[bisect_left(self._sizes, max(batch.group_tokens))]
        self._token_ids[:tokens] = batch.token_ids
        for group, own in enumerate(batch.group_tokens):
            torch.lt(self._indices[:size], own, out=self._token_mask[group * size : (group + 1) * size])
        hidden, aux = self._replays[size](batch)
        return hidden[:tokens], [states[:tokens] for states in aux]
