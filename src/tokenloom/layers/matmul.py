"""A linear layer's choice among kernels, made once for each token bucket."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from tokenloom.kernels.matrix import Format, Matrix
from tokenloom.kernels.op import Cost, Function, Op
from tokenloom.kernels.ops.activation import SILU_AND_MUL, GateCase
from tokenloom.kernels.ops.linear import LINEAR, LinearCase, scale_and_add
from tokenloom.kernels.ops.quantized import (
    QUANTIZE_ROWS,
    QUANTIZED_LINEAR,
    SCALED_LINEAR,
    QuantizedCase,
    QuantizeRowsCase,
)
from tokenloom.kernels.registry import TOKEN_BUCKETS, Registry, bucket_index
from tokenloom.layers.norm import RMSNorm

# (x, weight, bias, norm, residual): residual += multiplier * gate(norm(x) @ weight.T + bias), each part optional.
Product = Callable[[Tensor, Matrix, Tensor | None, RMSNorm | None, Tensor | None], Tensor]


class Matmul:
    """The products with a matrix of one shape and format: `matmul[tokens]` is the function to call.

    The norm before the product and the gate after it are fused where a kernel offers that. Otherwise they run apart,
    on their own ops' kernels.
    """

    def __init__(self, kernels: Registry, case: LinearCase, format: Format | None, multiplier: float = 1.0) -> None:
        self._format, self._multiplier = format, multiplier
        self._op: Op[Any] = LINEAR if format is None else QUANTIZED_LINEAR
        self._case = case if format is None else QuantizedCase(format=format, **asdict(case))
        self._ungated = kernels.bind(self._op, replace(self._case, gated=False))
        self._gated = kernels.bind(self._op, self._case)
        self._normed = kernels.bind(self._op, replace(self._case, norm=True))
        self._gate = (
            kernels.bind(SILU_AND_MUL, GateCase(width=case.rows // 2, dtype=case.dtype)) if case.gated else None
        )
        self._scaled = None
        if format is not None and format.for_inputs is not None:
            rows = QuantizeRowsCase(width=case.columns, format=format.for_inputs, dtype=case.dtype)
            self._quantize_rows = kernels.bind(QUANTIZE_ROWS, rows)
            self._scaled = kernels.bind(SCALED_LINEAR, self._case)
        self._products = [self._choose(tokens) for tokens in TOKEN_BUCKETS]

    def __getitem__(self, tokens: int) -> Product:
        return self._products[bucket_index(tokens)]

    def cost(self, tokens: int) -> Cost:
        return self._op.cost(replace(self._case, tokens=tokens, gated=False))

    def _choose(self, tokens: int) -> Product:
        case, bucket = self._case, bucket_index(tokens)
        if self._scaled is not None and self._scaled.is_wanted(tokens) and case.rows and case.columns:
            return self._with_quantized_inputs(self._quantize_rows[tokens], self._scaled[tokens])
        if self._gate is not None and self._gated.choices[bucket].is_reference and case.rows:
            norm_apart = self._with_gate_apart(self._ungated[tokens], self._gate[tokens])
        else:
            norm_apart = self._with_norm_apart(self._gated[tokens])
        if self._normed.choices[bucket].is_reference:
            return norm_apart
        return self._with_fused_norm(self._normed[tokens], norm_apart)

    def _with_quantized_inputs(self, quantize_rows: Function, kernel: Function) -> Product:
        """W8A8."""
        assert self._format is not None
        inputs_format, gated, multiplier = self._format.for_inputs, self._case.gated, self._multiplier

        def product(
            x: Tensor, weight: Matrix, bias: Tensor | None, norm: RMSNorm | None, residual: Tensor | None
        ) -> Tensor:
            values, scales = quantize_rows(_normed(x, norm), inputs_format)
            return kernel(Matrix(values, scales, inputs_format), weight, bias, x.dtype, gated, multiplier, residual)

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
