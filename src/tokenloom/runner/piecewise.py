"""Steps with a few prompt tokens. Launching their kernels one by one takes several times as long as running them."""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.batch import Batch, Gap
from tokenloom.parallel.executor import Executor
from tokenloom.parallel.placement import Call
from tokenloom.parallel.plan import stages_of
from tokenloom.runner.cuda_graphs import Graphs
from tokenloom.runner.transfer import Transfers

_SIZES = (16, 32, 64, 128, 256, 384, 512)  # beyond these, padding can cost a large model more than launches do


def short_step_sizes(executor: Executor, max_step_tokens: int) -> list[int]:
    """None for data-parallel groups, which would all be padded to the longest; nor where another package's module
    takes the batch, since it may read the rows that a capture lacks."""
    stages = [stage for stage in stages_of(executor.model) if stage.spec.call in (Call.WITH_BATCH, Call.FUSED)]
    homes = {executor.model.get_submodule(stage.name).forward.__module__.partition(".")[0] for stage in stages}
    if executor.plan.layout.data_parallel > 1 or homes - {"tokenloom"}:
        return []
    return sorted({min(size, max_step_tokens) for size in _SIZES})


def short_step_bytes(sizes: list[int], layers: int, row_bytes: int) -> int:
    """Roughly: the results that they keep, the largest one's activations, and the driver's share for each graph."""
    return (4 * sum(sizes) + 32 * max(sizes, default=0)) * row_bytes + len(sizes) * (layers + 1) * 2**17


class ShortSteps:
    """A step is padded to one of a few sizes and replayed. Only what touches the cache is launched, in the gaps."""

    def __init__(self, executor: Executor, sizes: list[int], graphs: Graphs, transfers: Transfers) -> None:
        self.most_tokens = sizes[-1]
        self._sizes = sizes
        self._transfers = transfers
        self._token_ids = torch.zeros(self.most_tokens, dtype=torch.int32, device=transfers.device)
        self._token_mask = torch.zeros_like(self._token_ids, dtype=torch.bool)

        def padded_body(size: int, gap: Gap) -> tuple[Tensor, list[Tensor]]:
            return executor.body(Batch(self._token_ids[:size], (), (), [size], self._token_mask[:size], gap=gap))

        self._replays = {size: graphs.capture_with_gaps(partial(padded_body, size)) for size in reversed(sizes)}

    def body(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """As `Executor.body`."""
        tokens = len(batch.token_ids)
        self._token_ids[:tokens] = batch.token_ids
        self._token_mask.copy_(self._transfers.upload(np.arange(self.most_tokens) < tokens, np.bool_))
        hidden, aux = self._replays[self._sizes[bisect_left(self._sizes, tokens)]](batch)
        return hidden[:tokens], [states[:tokens] for states in aux]
