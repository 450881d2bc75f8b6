"""A copy of a model that differs from it only as float32's rounding does."""

from functools import partial

import numpy as np
import onnx_ir as ir

from tokenloom.onnx.graphs import SMALL_BYTES
from tokenloom.onnx.program import HALF_TYPES


def with_other_rounding(model: ir.Model) -> ir.Model:
    """About half of the weights are one step nearer to zero. They are made when they are read, and never held."""
    copy = model.clone()
    for seed, value in enumerate(copy.graph.initializers.values()):
        weight = value.const_value
        if weight is not None and weight.dtype in (ir.DataType.FLOAT, *HALF_TYPES) and weight.nbytes > SMALL_BYTES:
            shape = ir.Shape(weight.shape.numpy())
            value.const_value = ir.LazyTensor(partial(_nudged, weight, seed), ir.DataType.FLOAT, shape)
    return copy


def _nudged(weight: ir.TensorProtocol, seed: int) -> ir.TensorProtocol:
    array = weight.numpy().astype(np.float32)
    chosen = np.random.default_rng(seed).integers(2, size=array.shape, dtype=bool) & np.isfinite(array)
    return ir.Tensor(np.nextafter(array, 0, out=array, where=chosen))
