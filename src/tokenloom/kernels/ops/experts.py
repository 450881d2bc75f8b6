"""The experts' matrix products, and the weighted sum of their results."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.matrix import (
    INT4,
    MXFP4,
    NVFP4,
    Format,
    Matrix,
    dequantize,
    gemm_format_refusal,
    gemv_format_refusal,
    quantize,
    random_matrix,
    stored_bytes,
)
from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random
from tokenloom.kernels.ops.activation import GELU_TANH, SILU, Gate
from tokenloom.kernels.ops.routing import NOWHERE, sort_by_expert
from tokenloom.kernels.tiles.gemm import GEMM_TILING, GemmShape
from tokenloom.kernels.tiles.hopper_gemm import HOPPER_TILING, hopper_refusal

_FP8_BLOCKS = Format("fp8", 128, 128)
_SWIGLU = Gate(1.702, 0.7, 1.0)


def expected_hits(experts: int, choices: float, tokens: int) -> float:
    """How many experts get a token, if each token picks that many of them at random."""
    return experts * (1 - (1 - min(1.0, choices / experts)) ** tokens) if experts else 0.0


@dataclass(frozen=True, kw_only=True)
class GroupedCase(Case):
    experts: int
    choices: int  # of each token
    rows: int  # of one expert's weight: twice the output's width if gated
    columns: int
    format: Format | None = None
    quantized_inputs: bool = False
    bias: bool = False
    gate: Gate | None = None
    running_totals: bool = False
    transposed: bool = False  # the weight is a view of [experts, columns, rows]
    local_share: float = 1.0  # of the pairs, those that are expected to have one of this rank's experts

    @property
    def inputs(self) -> Format | None:
        return self.format.for_inputs if self.format and self.quantized_inputs else None

    @property
    def gemm_shape(self) -> GemmShape:
        pairs, sizes = max(1, round(self.tokens * self.choices * self.local_share)), (self.rows, self.columns)
        gated = self.gate is not None
        return GemmShape(pairs, *sizes, self.dtype.itemsize, self.format, self.inputs, gated, max(1, self.experts))


def grouped_linear(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    order: Tensor,
    group_sizes: Tensor,
    dtype: torch.dtype,
    gate: Gate | None = None,
    running_totals: bool = False,
) -> Tensor:
    """gate(x @ weight[e].T + bias[e]) for each pair of a token and an expert e: [pairs, width], in the pairs' order.

    `order` lists the pairs by expert, in groups of `group_sizes`, which are counts or running totals. x has a row for
    each pair, or one for each token's run of pairs. Pairs beyond the last group are not computed: their rows hold
    anything (here NaN, so that a reader shows).
    """
    sizes = group_sizes.tolist()
    inputs, pairs = dequantize(x, torch.float32) if x.format else x.values, order.long()
    out = inputs.new_full((len(order), weight.values.shape[1] // (2 if gate else 1)), torch.nan)
    for expert, (start, end) in enumerate(pairwise([0, *(sizes if running_totals else accumulate(sizes))])):
        if end > start:
            own = pairs[start:end]
            matrix = dequantize(weight.select(expert), inputs.dtype)
            shift = None if bias is None else bias[expert].to(inputs.dtype)
            y = F.linear(inputs[own // (len(order) // len(inputs))], matrix, shift)
            out[own] = gate(*y.chunk(2, -1)) if gate else y
    return out.to(dtype)


def _random_ids(case: GroupedCase, random: Random) -> Tensor:
    """Each token's choices among all experts, of which the case holds the first."""
    experts = max(case.choices, round(case.experts / case.local_share))
    return random.normal(case.tokens, experts, dtype=torch.float32).topk(case.choices).indices.int()


def _grouped_inputs(case: GroupedCase, random: Random) -> Inputs:
    order, counts = sort_by_expert(_random_ids(case, random), case.experts)
    x = random.normal(case.tokens * (1 if case.gate else case.choices), case.columns, dtype=case.dtype)
    weight = random_matrix(random, case.experts, case.rows, case.columns, dtype=case.dtype, format=case.format)
    return {
        "x": quantize(x, case.inputs),
        "weight": weight._replace(values=weight.values.mT.contiguous().mT) if case.transposed else weight,
        "bias": random.normal(case.experts, case.rows, dtype=case.dtype) if case.bias else None,
        "order": order,
        "group_sizes": counts.cumsum(0, dtype=torch.int32) if case.running_totals else counts,
        "dtype": case.dtype,
        "gate": case.gate,
        "running_totals": case.running_totals,
    }


def _grouped_cost(case: GroupedCase) -> Cost:
    pairs, size = case.tokens * case.choices * case.local_share, case.dtype.itemsize
    hit = expected_hits(case.experts, case.choices * case.local_share, case.tokens)
    moved = case.tokens * case.columns + pairs * case.rows // 2 if case.gate else pairs * (case.columns + case.rows)
    stored = stored_bytes(case.rows, case.columns, case.format, case.dtype)
    flops = 2 * pairs * case.rows * case.columns
    return Cost(flops, hit * stored, moved * size, flops if case.format and case.format.for_inputs else 0.0)


def _grouped_refuses(platform: Platform, case: GroupedCase) -> str | None:
    if case.transposed and case.format and case.format.in_blocks:
        return "reads packed weights along their rows"
    return gemm_format_refusal(platform, case.format, case.dtype, case.quantized_inputs)


def gluon_cannot(platform: Platform, case: GroupedCase) -> str | None:
    if case.format is None:
        return "takes quantised experts: Triton gathers its tokens, and is as fast in 16 bits"
    if case.transposed:
        return "reads weights along their rows"
    if case.format == MXFP4 and case.dtype != torch.bfloat16:
        return "takes MXFP4 with bfloat16 only"
    return hopper_refusal(platform, case.gemm_shape) or _grouped_refuses(platform, case)


def _gluon_refuses(platform: Platform, case: GroupedCase) -> str | None:
    if case.inputs and case.gemm_shape.load <= 16:
        return "up to 16 tokens an expert, Triton is as fast"
    return gluon_cannot(platform, case)


def _grouped_kernels(function: str) -> list[Kernel[GroupedCase]]:
    return [
        Kernel(
            "gluon", f"tokenloom.kernels.gpu.hopper_gemm.launch:{function}", 20, _gluon_refuses, tiling=HOPPER_TILING
        ),
        Kernel("triton", f"tokenloom.kernels.gpu.gemm:{function}", 10, _grouped_refuses, tiling=GEMM_TILING),
    ]


_SMALL = GroupedCase(tokens=9, experts=3, choices=2, rows=72, columns=160, local_share=0.75)
GROUPED_LINEAR = Op(
    name="grouped_linear",
    reference=grouped_linear,
    inputs=_grouped_inputs,
    cost=_grouped_cost,
    kernels=_grouped_kernels("grouped_linear"),
    checks=[
        GroupedCase(
            tokens=2, experts=9, choices=2, rows=7, columns=33, bias=True, running_totals=True, local_share=0.9
        ),
        replace(_SMALL, format=Format("int8"), quantized_inputs=True, bias=True, gate=SILU, transposed=True),
        replace(_SMALL, format=_FP8_BLOCKS, quantized_inputs=True, rows=136),
        replace(_SMALL, format=Format("fp8", 4, 64), gate=SILU),
        replace(_SMALL, format=Format("int8", 1, 128, weights_only=True)),
        replace(_SMALL, format=Format("int4", 1, 64, zero_points=True), bias=True, gate=SILU),
        replace(_SMALL, format=NVFP4, rows=40),
        replace(_SMALL, format=NVFP4, rows=48),
        replace(_SMALL, format=Format("int4", 1, 32, zero_points=True), rows=160, gate=SILU),
        replace(_SMALL, format=Format("int8", 1, 32, zero_points=True), rows=20, columns=80),
        replace(_SMALL, tokens=150, experts=2, gate=GELU_TANH),
        replace(_SMALL, tokens=60, experts=2, rows=48, format=_FP8_BLOCKS, quantized_inputs=True, bias=True),
        replace(_SMALL, tokens=40, experts=2, rows=80, format=MXFP4, running_totals=True),
        replace(_SMALL, rows=96, format=MXFP4, bias=True, gate=_SWIGLU),
    ],
    benchmarks=[
        GroupedCase(tokens=tokens, experts=128, choices=8, rows=rows, columns=columns, format=format, gate=gate)
        for tokens in (32, 8192)
        for format in (None, INT4, NVFP4)
        for rows, columns, gate in ((1536, 2048, SILU), (2048, 768, None))
    ]
    + [
        GroupedCase(tokens=tokens, experts=32, choices=4, rows=5760, columns=2880, format=MXFP4, gate=_SWIGLU)
        for tokens in (32, 256, 8192)
    ],
    reference_is_capturable=False,
)


def grouped_gate_up(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    order: Tensor,
    group_sizes: Tensor,
    dtype: torch.dtype,
    gate: Gate,
    format: Format,
) -> Matrix:
    """A gated `grouped_linear` in W8A8, whose result is quantised to `format` for the down projection."""
    return quantize(grouped_linear(x, weight, bias, order, group_sizes, dtype, gate), format)


def _gate_up_inputs(case: GroupedCase, random: Random) -> Inputs:
    inputs = _grouped_inputs(case, random)
    del inputs["running_totals"]
    return inputs | {"format": case.inputs}


_GATE_UP = replace(_SMALL, quantized_inputs=True, gate=SILU)
GROUPED_GATE_UP = Op(
    name="grouped_gate_up",
    reference=grouped_gate_up,
    inputs=_gate_up_inputs,
    cost=_grouped_cost,
    kernels=_grouped_kernels("grouped_gate_up"),
    checks=[
        replace(_GATE_UP, format=Format("int8"), bias=True),
        replace(_GATE_UP, format=_FP8_BLOCKS, rows=400),
        replace(_GATE_UP, tokens=60, experts=2, rows=96, format=Format("fp8")),
    ],
    benchmarks=[
        replace(_GATE_UP, tokens=tokens, experts=128, choices=8, rows=1536, columns=2048, format=_FP8_BLOCKS)
        for tokens in (32, 8192)
    ],
    reference_is_capturable=False,
)


@dataclass(frozen=True, kw_only=True)
class CombineCase(Case):
    width: int
    choices: int
    adds: bool = False


def combine(rows: Tensor, weights: Tensor, ids: Tensor, experts: int, residual: Tensor | None = None) -> Tensor:
    """Each token's weighted sum of its `rows` [pairs, width], over its ids below `experts`; added to the residual."""
    served = ((ids >= 0) & (ids < experts))[..., None]
    y = torch.where(served, rows.unflatten(0, ids.shape) * weights[..., None], 0.0).sum(1)
    return y.to(rows.dtype) if residual is None else residual.add_(y)


def _combine_inputs(case: CombineCase, random: Random) -> Inputs:
    ids = random.integers(NOWHERE, 65 if case.tokens > 9 else 3, case.tokens, case.choices)
    experts = 64 if case.tokens > 9 else 2
    rows = random.normal(ids.numel(), case.width, dtype=case.dtype)
    return {
        "rows": rows.masked_fill_(((ids < 0) | (ids == experts)).view(-1, 1), torch.nan),
        "weights": random.normal(*ids.shape, dtype=torch.float32),
        "ids": ids,
        "experts": experts,
        "residual": random.normal(case.tokens, case.width, dtype=case.dtype) if case.adds else None,
    }


def _combine_cost(case: CombineCase) -> Cost:
    return Cost(activation_bytes=case.tokens * (case.choices + 1 + case.adds) * case.width * case.dtype.itemsize)


COMBINE = Op(
    name="combine",
    reference=combine,
    inputs=_combine_inputs,
    cost=_combine_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.routing:combine")],
    checks=[CombineCase(tokens=3, width=7, choices=9), CombineCase(tokens=2, width=2880, choices=4, adds=True)],
    benchmarks=[CombineCase(tokens=tokens, width=2048, choices=8, adds=True) for tokens in (32, 8192)],
    mutates=["residual"],
)


class Experts(NamedTuple):
    """A rank's experts. The first half of `up`'s rows is the gate."""

    up: Matrix  # [experts, 2 * width, hidden]
    down: Matrix  # [experts, hidden, width]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gate: Gate = SILU


@dataclass(frozen=True, kw_only=True)
class ExpertsCase(Case):
    experts: int
    choices: int
    hidden_size: int
    width: int
    format: Format | None = None
    bias: bool = False
    gate: Gate = SILU
    transposed: bool = False
    adds: bool = False
    local_share: float = 1.0  # as in GroupedCase

    def products(self, quantized_inputs: bool = False) -> tuple[GroupedCase, GroupedCase]:
        alike = ("tokens", "dtype", "experts", "choices", "format", "bias", "transposed", "local_share")
        down = GroupedCase(
            rows=self.hidden_size,
            columns=self.width,
            quantized_inputs=quantized_inputs,
            **{name: getattr(self, name) for name in alike},
        )
        fused = self.gate if self.gate.halves == 2 else None
        return replace(down, rows=self.gate.halves * self.width, columns=self.hidden_size, gate=fused), down


def token_experts(x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, residual: Tensor | None = None) -> Tensor:
    """Both products and the weighted sum for one token, which needs no sort: residual += experts(x)."""
    count = len(experts.up.values)
    chosen = ids.flatten().clamp(0, count - 1).long()

    def product(rows: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        y = (dequantize(matrix.select(chosen), x.dtype) @ rows[..., None])[..., 0]
        return y if bias is None else y + bias[chosen]

    up = product(x.repeat_interleave(ids.shape[1], 0), experts.up, experts.up_bias)
    down = product(experts.gate(*up.chunk(2, -1)), experts.down, experts.down_bias)
    return combine(down, weights, ids, count, residual)


def _token_inputs(case: ExpertsCase, random: Random) -> Inputs:
    dtype, hidden = case.dtype, case.hidden_size
    shapes = (case.experts, 2 * case.width, hidden), (case.experts, hidden, case.width)
    up, down = (random_matrix(random, *shape, dtype=dtype, format=case.format) for shape in shapes)
    up_bias, down_bias = (random.normal(*shape[:2], dtype=dtype, std=0.3) if case.bias else None for shape in shapes)
    ids = _random_ids(case.products()[0], random)
    if case.choices == case.experts:
        ids[:, 1] = NOWHERE
    return {
        "x": random.normal(case.tokens, hidden, dtype=dtype),
        "experts": Experts(up, down, up_bias, down_bias, case.gate),
        "weights": random.normal(*ids.shape, dtype=torch.float32),
        "ids": ids,
        "residual": random.normal(case.tokens, hidden, dtype=dtype) if case.adds else None,
    }


def token_refuses(platform: Platform, case: ExpertsCase) -> str | None:
    if case.tokens > 1:
        return "takes one token"
    if not case.experts * case.width:
        return "there are no weights"
    if case.gate.halves != 2:
        return "takes gated experts"
    return "reads weights along their rows" if case.transposed else gemv_format_refusal(case.format, case.dtype)


TOKEN_EXPERTS = Op(
    name="token_experts",
    reference=token_experts,
    inputs=_token_inputs,
    cost=lambda case: sum(map(_grouped_cost, case.products()), Cost()),
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.gemv:token_experts", refuses=token_refuses)],
    checks=[
        ExpertsCase(experts=3, choices=3, hidden_size=21, width=5, bias=True),
        ExpertsCase(experts=1, choices=3, hidden_size=24, width=8, local_share=1 / 3, adds=True),  # a shared expert
        ExpertsCase(experts=3, choices=2, hidden_size=48, width=16, format=Format("int8"), gate=GELU_TANH),
        ExpertsCase(experts=3, choices=2, hidden_size=48, width=40, format=Format("fp8", 8, 32), adds=True),
        ExpertsCase(experts=3, choices=3, hidden_size=32, width=32, format=Format("int4", 1, 32, zero_points=True)),
        ExpertsCase(experts=3, choices=1, hidden_size=64, width=32, format=NVFP4, bias=True, adds=True),
        ExpertsCase(experts=3, choices=2, hidden_size=16, width=8, format=Format("int8", 1, 8, zero_points=True)),
        ExpertsCase(experts=3, choices=3, hidden_size=64, width=32, format=MXFP4, bias=True, gate=_SWIGLU, adds=True),
    ],
    benchmarks=[
        *(
            ExpertsCase(experts=128, choices=8, hidden_size=2048, width=768, format=format, adds=True)
            for format in (None, INT4, NVFP4)
        ),
        ExpertsCase(experts=32, choices=4, hidden_size=2880, width=2880, format=MXFP4, bias=True, adds=True),
    ],
    mutates=["residual"],
)
