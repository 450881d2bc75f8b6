"""A linear layer's choice among kernels, made once for each token bucket."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import Tensor

from tokenloom.kernels.matrix import Format, Matrix
from tokenloom.kernels.op import Cost, Function, Op
from tokenloom.kernels.ops.activation import SILU_AND_MUL, GateCase
from tokenloom.kernels.ops.linear import LINEAR, LinearCase, scale_and_add
from tokenloom.kernels.ops.quantized import (
    QUANTIZE_ROWS,
    QUANTIZED_LINEAR,
    RMS_NORM_QUANTIZE,
    SCALED_GATE_UP,
    SCALED_LINEAR,
    QuantizedCase,
    QuantizeRowsCase,
    ScaledCase,
)
from tokenloom.kernels.registry import TOKEN_BUCKETS, Registry, bucket_index
from tokenloom.layers.norm import RMSNorm

# (x, weight, bias, norm, residual): residual += multiplier * gate(norm(x) @ weight.T + bias), each part optional.
# Where `Matmul.input_format` is not None, x may also be a Matrix in that format.
Product = Callable[[Any, Matrix, Tensor | None, RMSNorm | None, Tensor | None], Tensor]


class Matmul:
    """The products with a matrix of one shape and format: `matmul[tokens]` is the function to call.

    The norm before the product, the gate after it and the quantisation of activations are fused where a kernel offers
    that. Otherwise they run apart, on their own ops' kernels.
    """

    def __init__(self, kernels: Registry, case: LinearCase, format: Format | None, multiplier: float = 1.0) -> None:
        self._format, self._multiplier = format, multiplier
        self._op: Op[Any] = LINEAR if format is None else QUANTIZED_LINEAR
        self._case = case if format is None else QuantizedCase(format=format, **asdict(case))
        bind = partial(kernels.bind, optional=True)
        self._ungated = bind(self._op, replace(self._case, gated=False))
        self._gated = bind(self._op, self._case)
        self._normed = bind(self._op, replace(self._case, norm=True))
        self._gate = bind(SILU_AND_MUL, GateCase(width=case.rows // 2, dtype=case.dtype)) if case.gated else None
        self._scaled = self._gate_up = None
        if format is not None and format.for_inputs is not None and case.rows and case.columns:
            rows = QuantizeRowsCase(width=case.columns, format=format.for_inputs, dtype=case.dtype)
            self._quantize_rows, self._norm_quantize = bind(QUANTIZE_ROWS, rows), bind(RMS_NORM_QUANTIZE, rows)
            scaled = ScaledCase(format=format, **asdict(case))
            self._gate_up = bind(SCALED_GATE_UP, scaled) if case.gated and multiplier == 1.0 else None
            self._scaled = bind(SCALED_LINEAR, scaled)
        self._products = [self._choose(tokens) for tokens in TOKEN_BUCKETS]
        self._gate_ups = [self._choose_gate_up(tokens) for tokens in TOKEN_BUCKETS]

    def __getitem__(self, tokens: int) -> Product:
        return self._products[bucket_index(tokens)]

    def input_format(self, tokens: int) -> Format | None:
        """What this many activations are quantised to (W8A8), if they are."""
        return self._format.for_inputs if self._format and self._scaled and self._scaled.is_wanted(tokens) else None

    def feed(
        self, following: "Matmul", x: Tensor, weight: Matrix, bias: Tensor | None, norm: RMSNorm | None
    ) -> Tensor | Matrix:
        """The product, already quantised for the one that follows where a kernel offers that."""
        tokens = x.shape[0]
        gate_up = self._gate_ups[bucket_index(tokens)]
        if gate_up is None or (format := following.input_format(tokens)) != self.input_format(tokens):
            return self[tokens](x, weight, bias, norm, None)
        return gate_up(self._quantized(x, norm), weight, bias, x.dtype, format)

    def cost(self, tokens: int) -> Cost:
        return self._op.cost(replace(self._case, tokens=tokens, gated=False))

    def _choose(self, tokens: int) -> Product:
        case, bucket = self._case, bucket_index(tokens)
        if self._scaled is not None and self._scaled.is_wanted(tokens):
            return self._with_quantized_inputs(self._scaled.use(tokens))
        if self._gate is not None and self._gated.choices[bucket].is_reference and case.rows:
            norm_apart = self._with_gate_apart(self._ungated.use(tokens), self._gate.use(tokens))
        else:
            norm_apart = self._with_norm_apart(self._gated.use(tokens))
        if self._normed.choices[bucket].is_reference:
            return norm_apart
        return self._with_fused_norm(self._normed.use(tokens), norm_apart)

    def _choose_gate_up(self, tokens: int) -> Function | None:
        if self._gate_up is None or self._scaled is None or not self._scaled.is_wanted(tokens):
            return None
        return self._gate_up.use(tokens) if self._gate_up.stands_in_for(self._scaled, tokens) else None

    def _quantized(self, x: Tensor, norm: RMSNorm | None) -> Matrix:
        assert self._format is not None
        tokens, format = x.shape[0], self._format.for_inputs
        if norm is not None and self._norm_quantize.is_wanted(tokens):
            return self._norm_quantize[tokens](x, norm.weight, norm.eps, format)
        values, scales = self._quantize_rows[tokens](_normed(x, norm), format)
        return Matrix(values, scales, format)

    def _with_quantized_inputs(self, kernel: Function) -> Product:
        dtype, gated, multiplier = self._case.dtype, self._case.gated, self._multiplier

        def product(
            x: Tensor | Matrix, weight: Matrix, bias: Tensor | None, norm: RMSNorm | None, residual: Tensor | None
        ) -> Tensor:
            inputs = x if isinstance(x, Matrix) else self._quantized(x, norm)
            return kernel(inputs, weight, bias, dtype, gated, multiplier, residual)

        return product

    def _with_fused_norm(self, kernel: Function, without_norm: Product) -> Product:
        gated, multiplier = self._case.gated, self._multiplier

        def product(
            x: Tensor, weight: Matrix, bias: Tensor | None, norm: RMSNorm | None, residual: Tensor | None
        ) -> Tensor:
            if norm is None:
                return without_norm(x, weight, bias, None, residual)
            return kernel(x, _operand(weight), bias, norm.weight, norm.eps, gated, multiplier, residual)

        return product

    def _with_norm_apart(self, kernel: Function) -> Product:
        gated, multiplier = self._case.gated, self._multiplier

        def product(
            x: Tensor, weight: Matrix, bias: Tensor | None, norm: RMSNorm | None, residual: Tensor | None
        ) -> Tensor:
            return kernel(_normed(x, norm), _operand(weight), bias, None, 0.0, gated, multiplier, residual)

        return product

    def _with_gate_apart(self, kernel: Function, gate: Function) -> Product:
        multiplier = self._multiplier

        def product(
            x: Tensor, weight: Matrix, bias: Tensor | None, norm: RMSNorm | None, residual: Tensor | None
        ) -> Tensor:
            return scale_and_add(gate(kernel(_normed(x, norm), _operand(weight), bias)), multiplier, residual)

        return product


def _normed(x: Tensor, norm: RMSNorm | None) -> Tensor:
    return x if norm is None else norm.forward(x)


def _operand(weight: Matrix) -> Matrix | Tensor:
    """The op `linear` takes a plain tensor, and `quantized_linear` a Matrix."""
    return weight.values if weight.format is None else weight
