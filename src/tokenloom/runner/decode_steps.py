"""Steps without prompts: padded to a bucket, and replayed as full CUDA graphs where there are any."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.batch import Batch
from tokenloom.parallel.executor import Executor
from tokenloom.runner.adapters import Adapters
from tokenloom.runner.cuda_graphs import GraphCapture
from tokenloom.runner.forward_output import ForwardOutput
from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation.verifier import Verifier
from tokenloom.scheduler.step_plan import StepShape


def decode_buckets(max_num_seqs: int) -> list[int]:
    """The batch sizes that decode steps are padded to. Below the GEMMs' ridge, padding rows cost almost nothing."""
    sizes = (1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, 256, 32), *range(256, 512, 64), *range(512, max_num_seqs, 128))
    return [size for size in sizes if size < max_num_seqs] + [max_num_seqs]


@dataclass
class _Launches:
    """The phases of a step of one batch size and query length. Each is a plain call, or the replay of its graph."""

    propose: Callable[[], None] | None
    forward: Callable[[], ForwardOutput]
    verify: Callable[[], Tensor] | None


class DecodeSteps:
    """Call `prepare`, `forward` and, with a drafter, `verify`, in this order. Sampling comes before the last."""

    def __init__(self, executor: Executor, slots: Slots, verifier: Verifier | None, adapters: Adapters) -> None:
        self.buckets = decode_buckets(slots.count)
        self._executor = executor
        self._slots = slots
        self._verifier = verifier
        self._adapters = adapters
        self._groups = executor.plan.layout.data_parallel
        self._graphs: dict[tuple[int, int], _Launches] = {}
        self._launches: _Launches
        self._output: ForwardOutput

        # The graphs' only inputs. Most steps change neither the slots nor the mask.
        device = slots.transfers.device
        self._batch_slots = torch.full((slots.count,), slots.null, device=device)
        self._request_mask = torch.ones(self._groups * slots.count, dtype=torch.bool, device=device)
        self._sampled = torch.zeros_like(slots.token_ids).view(-1)
        self._uploaded: tuple[list[int], Sequence[int]] = ([], ())

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def capture(self, graphs: GraphCapture, shapes: Iterable[tuple[int, int]]) -> None:
        """For each batch size and query length."""
        self._upload([], [0] * self._groups, self.buckets[-1])
        for requests, query_len in sorted(shapes, key=lambda shape: -shape[0] * shape[1]):
            launches = self._eager_launches(requests, query_len, padded=True)
            launches.propose = launches.propose and graphs.capture(launches.propose)
            launches.forward = graphs.capture(launches.forward)
            if launches.verify is not None:
                self._output = launches.forward()
                launches.verify = graphs.capture(launches.verify)
            self._graphs[requests, query_len] = launches

    def prepare(self, slots: list[int], shape: StepShape) -> None:
        """Uploads the batch, and lets the drafter finish its drafts."""
        padded = self.has_graphs or self._groups > 1
        requests = self.buckets[bisect_left(self.buckets, max(shape.group_tokens))] if padded else len(slots)
        self._upload(slots, shape.group_tokens, requests)
        if self.has_graphs:
            self._launches = self._graphs[requests, shape.query_len]
        else:
            self._launches = self._eager_launches(requests, shape.query_len, padded)
        if self._launches.propose is not None:
            self._launches.propose()

    def drafts(self, requests: int, query_len: int) -> Tensor:
        """[requests, query_len - 1], of the prepared step."""
        return self._slots.token_ids[self._batch_slots[:requests], 1:query_len]

    def forward(self) -> ForwardOutput:
        self._output = self._launches.forward()
        return self._output

    def verify(self, token_ids: Tensor) -> Tensor:
        """As `Verifier.verify`, for the rows that are not padding."""
        assert self._launches.verify is not None
        self._sampled[: len(token_ids)] = token_ids
        return self._launches.verify()[:, : len(token_ids) // self._output.query_len].clone()

    def _upload(self, slots: list[int], group_tokens: Sequence[int], requests: int) -> None:
        if (slots, group_tokens) != self._uploaded:
            self._uploaded = slots, group_tokens
            upload = self._slots.transfers.upload
            self._batch_slots[:requests] = upload(slots + [self._slots.null] * (requests - len(slots)))
            mask = np.arange(requests) < np.array(group_tokens)[:, None]
            self._request_mask[: mask.size] = upload(mask.ravel(), np.bool_)

    def _eager_launches(self, requests: int, query_len: int, padded: bool) -> _Launches:
        slots = self._batch_slots[:requests]
        mask = self._request_mask[: self._groups * requests] if padded else None
        launches = _Launches(None, partial(self._forward, slots, mask, query_len), None)
        if self._verifier is not None:
            verifier, drafter = self._verifier, self._verifier.drafter
            launches.verify = lambda: verifier.verify(self._output, self._sampled[: requests * query_len])
            if drafter.drafts_in_passes and query_len > 2:
                launches.propose = partial(drafter.propose, slots, query_len - 1, [requests] * self._groups, mask)
        return launches

    def _forward(self, slots: Tensor, request_mask: Tensor | None, query_len: int) -> ForwardOutput:
        token_ids, metadata = self._slots.decode_inputs(slots, query_len)
        mask = None if request_mask is None else request_mask[:, None].expand(-1, query_len).contiguous().view(-1)
        batch = Batch(token_ids, metadata, (), [len(token_ids)] * self._groups, mask)
        with self._adapters.applied_to(batch):
            hidden, aux = self._executor.body(batch)
            logits = self._executor.head(hidden, batch)
        return ForwardOutput(batch, aux, logits, metadata[0].slots, metadata[0].positions, query_len)
