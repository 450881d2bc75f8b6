"""Which steps get a CUDA graph, and what the graphs will take of the device's memory."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import torch

from tokenloom.core.options import EngineOptions
from tokenloom.kernels.ops.sampling import PENALIZE, SAMPLE
from tokenloom.kernels.registry import Registry
from tokenloom.parallel.collectives import Communicator
from tokenloom.parallel.executor import Executor
from tokenloom.runner.model_runner import ModelRunner
from tokenloom.runner.piecewise_steps import piecewise_sizes
from tokenloom.scheduler.pacer import decode_query_lens

logger = logging.getLogger(__name__)

_OUTSIDE_GRAPHS = {PENALIZE.name, SAMPLE.name}

# For the estimate, in hidden states for each token.
_KEPT_FOR_VERIFYING = 8  # by a decode graph with drafts: once for the drafter, and once for each recurrent layer
_KEPT_BY_PIECES = 4  # by each size of the piecewise graphs
_ACTIVATIONS = 32  # of the largest size, whose memory the others reuse
_DRIVER_BYTES_A_GRAPH = 2**17


@dataclass(frozen=True)
class GraphShapes:
    decode: list[tuple[int, int]]  # batch sizes and query lengths
    piecewise: list[int]  # token counts

    @classmethod
    def of(cls, runner: ModelRunner, options: EngineOptions, max_num_batched_tokens: int) -> Self:
        decode = [
            (requests, query_len)
            for requests in runner.decode_steps.buckets
            for query_len in decode_query_lens(requests, options.num_speculative_tokens, max_num_batched_tokens)
        ]
        return cls(decode, piecewise_sizes(runner.executor, max_num_batched_tokens) if options.piecewise_graphs else [])

    def agreed(self, ranks: Communicator) -> Self:
        """Only the kinds of graph that every rank has: a padded step and an eager one have different collectives."""
        has_decode, has_piecewise = map(all, zip(*ranks.gather_values([self.decode, self.piecewise]), strict=True))
        return replace(
            self, decode=self.decode if has_decode else [], piecewise=self.piecewise if has_piecewise else []
        )

    def capturable(self, executor: Executor, kernels: Registry) -> Self:
        """Without the steps in which some module or kernel waits for the device."""

        def waiting(tokens: list[int]) -> list[str]:
            of_all_groups = max(tokens, default=1) * executor.plan.layout.data_parallel
            return [op for op in kernels.uncapturable(of_all_groups) if op not in _OUTSIDE_GRAPHS]

        if not executor.is_capturable:
            logger.warning("No CUDA graphs: this model's modules wait for the device.")
            return replace(self, decode=[], piecewise=[])
        if ops := waiting(self._decode_tokens):
            logger.warning("No CUDA graphs: the kernels chosen for %s wait for the device.", ", ".join(ops))
            return replace(self, decode=[], piecewise=[])
        return replace(self, piecewise=[]) if waiting(self.piecewise) else self

    def estimated_bytes(self, runner: ModelRunner, hidden_size: int, dtype: torch.dtype) -> int:
        """Each decode graph keeps its logits, and all share the activations of the largest."""
        layout = runner.kv_store.layout
        kept = 0 if runner.drafter is None else _KEPT_FOR_VERIFYING * (1 + len(layout.stateful))
        decode_tokens = sum(self._decode_tokens) + max(self._decode_tokens, default=0)
        values = decode_tokens * (runner.sampler.vocab_size + kept * hidden_size)
        groups = runner.executor.plan.layout.data_parallel  # a rank's experts get the tokens of all
        largest = groups * max(self.piecewise, default=0) + (groups - 1) * max(self._decode_tokens, default=0)
        values += (_KEPT_BY_PIECES * sum(self.piecewise) + _ACTIVATIONS * largest) * hidden_size
        pieces = len(self.piecewise) * (len(layout.paged) + len(layout.stateful) + 1)
        return values * dtype.itemsize + pieces * _DRIVER_BYTES_A_GRAPH

    @property
    def _decode_tokens(self) -> list[int]:
        return [requests * query_len for requests, query_len in self.decode]
