"""The kernels that run between a product's turns while it is tuned, as others do in a step.

Under dependent launch a kernel starts on the multiprocessors that the one before leaves free. Timed against itself, a
tile that leaves many free therefore looks better than it is in a step.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tokenloom.bench.kernel_check import arguments_of
from tokenloom.kernels.matrix import INT4
from tokenloom.kernels.op import Case, Op, Random
from tokenloom.kernels.ops.attention import DECODE_ATTENTION, AttentionCase
from tokenloom.kernels.ops.linear import LinearCase
from tokenloom.kernels.ops.norm import ADD_RMS_NORM, NormCase
from tokenloom.kernels.ops.quantized import QUANTIZED_LINEAR, QuantizedCase
from tokenloom.kernels.registry import Registry, detect_platform

Call = Callable[[], Any]

_MOST_DECODED = 64  # tokens; with more, attention's own time would drown the differences between tiles
_MOST_TOKENS = 256  # with more, a product's start and end are little of its time
_COPIES = 4  # of a neighbour's inputs, so that they have left L2 when their turn comes again
_PRODUCT = QuantizedCase(tokens=16, rows=4096, columns=4096, format=INT4)
_ATTENTION = AttentionCase(one_token_each=True, past=256, heads=32, kv_heads=8, head_size=128)


class Neighbours:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._registry = Registry(detect_platform(device))
        self._calls: dict[tuple[Case, int], Call] = {}

    def of(self, case: Case, turn: int) -> list[Call]:
        """What runs from the case's turn before to this one. One token's products follow each other directly."""
        if case.tokens == 1:
            return []
        norm = self._call(ADD_RMS_NORM, NormCase(width=4096), 0)
        if not isinstance(case, LinearCase) or case.tokens > _MOST_TOKENS:
            return [norm]
        product = self._call(QUANTIZED_LINEAR, _PRODUCT, turn)
        if case.gated:
            return [product, norm]
        if case.rows > case.columns and case.tokens <= _MOST_DECODED:  # as for queries, keys and values
            return [self._call(DECODE_ATTENTION, replace(_ATTENTION, tokens=case.tokens), turn), product, norm]
        return [norm, product, norm]

    def _call(self, op: Op[Any], case: Case, turn: int) -> Call:
        """It has run once, and so can be captured."""
        if (key := (case, turn % _COPIES)) not in self._calls:
            arguments = arguments_of(op, op.inputs(case, Random(self._device)))
            self._calls[key] = partial(self._registry.choose(op, case).kernel.function, *arguments)
            self._calls[key]()
        return self._calls[key]
