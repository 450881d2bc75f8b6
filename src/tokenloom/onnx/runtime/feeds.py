"""Makes inputs for a graph: checks a user's, resizes them, or invents them from names, types and shapes."""

import re

import numpy as np
import onnx_ir as ir

from tokenloom.core.errors import ConfigError
from tokenloom.onnx.formats.files import Arrays
from tokenloom.onnx.formats.graphs import name_of, op_of
from tokenloom.onnx.runtime.program import HALF_TYPES

Sizes = dict[str, int]  # by the name of a dynamic axis

BATCH = "batch"
_NOT_BATCH = re.compile("seq|len|token|time|frame")
_MASKED_OUT = -1e4


def _input_axes(value: ir.Value) -> list[int | str]:
    """Each axis's fixed size, or a name that it shares with the axes of the same size."""
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        raise ConfigError(f"Cannot invent the input '{value.name}', which has no tensor shape. Give --inputs FILE.npz.")
    axes: list[int | str] = []
    for index, dim in enumerate(value.shape):
        if isinstance(dim, int) and dim >= 0:
            axes.append(dim)
            continue
        name = "" if isinstance(dim, int) else str(dim.value or "")
        leads = index == 0 and not _NOT_BATCH.search(name.lower())
        axes.append(BATCH if leads or name.lower() in ("batch", "batch_size") else name or f"axis {index}")
    return axes


def dynamic_axes(graph: ir.Graph) -> list[str]:
    shaped = [value for value in graph.inputs if value.shape is not None]
    return list(dict.fromkeys(axis for value in shaped for axis in _input_axes(value) if isinstance(axis, str)))


def conform(graph: ir.Graph, given: Arrays) -> Arrays:
    """The user's arrays in the types that the graph computes in."""
    names = [name_of(value) for value in graph.inputs]
    if missing := [name for name in names if name not in given]:
        raise ConfigError(f"The inputs lack {missing}: the model takes {names}, and got {list(given)}.")
    feeds = {}
    for name, value in zip(names, graph.inputs, strict=True):
        array, dtype = given[name], _dtype_of(value)
        if value.shape is not None:
            axes = _input_axes(value)
            fixed = ((axis, size) for axis, size in zip(axes, array.shape, strict=False) if isinstance(axis, int))
            if len(axes) != array.ndim or any(axis != size for axis, size in fixed):
                raise ConfigError(f"The input '{name}' has the shape {list(array.shape)}, and the model takes {axes}.")
        if array.dtype.kind not in "biuf" or (dtype.kind != "f" and not np.array_equal(array.astype(dtype), array)):
            raise ConfigError(f"The input '{name}' holds {array.dtype} values that do not fit the model's {dtype}.")
        feeds[name] = array.astype(dtype, order="C")
    return feeds


def sizes_of(graph: ir.Graph, feeds: Arrays) -> Sizes:
    """The size of each dynamic axis in these inputs."""
    return {
        axis: size
        for value in graph.inputs
        if value.shape is not None
        for axis, size in zip(_input_axes(value), feeds[name_of(value)].shape, strict=True)
        if isinstance(axis, str)
    }


def resize(graph: ir.Graph, feeds: Arrays, sizes: Sizes) -> Arrays:
    """The same values, repeated or cut short along the dynamic axes."""
    resized = dict(feeds)
    for value in graph.inputs:
        array = feeds[name_of(value)]
        if value.shape is None or array.size == 0:
            continue
        for index, axis in enumerate(_input_axes(value)):
            if isinstance(axis, str):
                array = array.take(np.arange(sizes[axis]), index, mode="wrap")
        # Copies of one row would hide a fault that mixes up the batch.
        if array.dtype.kind == "f" and not _is_mask(value):
            array = np.asarray(array * np.random.default_rng(0).uniform(0.8, 1.2, array.shape), array.dtype)
        resized[name_of(value)] = array
    return resized


def varied_inputs(graph: ir.Graph, feeds: Arrays) -> Arrays:
    """Replacements for the inputs that hold one value throughout: equal tokens could be mixed up unseen."""
    random, varied = np.random.default_rng(0), {}
    for value in graph.inputs:
        name, array = name_of(value), feeds[name_of(value)]
        if array.ndim < 2 or array.size < 2 or (array != array.flat[0]).any():
            continue
        if _is_mask(value):
            # Where 0 marks a token the mask is additive, or flags the padding. Otherwise 0 marks the padding.
            masked_out = _MASKED_OUT if array.dtype.kind == "f" else 1
            varied[name] = _padded(array.copy(), masked_out if array.flat[0] == 0 else 0)
        elif array.dtype.kind == "f":
            varied[name] = np.asarray(array + random.standard_normal(array.shape), array.dtype)
        elif rows := _table_rows(value):
            varied[name] = random.integers(rows, size=array.shape).astype(array.dtype)
    return varied


def invent(graph: ir.Graph, sizes: Sizes) -> Arrays:
    """Random inputs of these sizes, guessed from their names and types: masks, positions, ids or activations."""
    random = np.random.default_rng(list(sizes.values()))
    feeds = {}
    for value in graph.inputs:
        name, dtype = name_of(value), _dtype_of(value)
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in _input_axes(value)]
        if _is_mask(value) and shape:
            # A float mask with the scores' axes is added to them; any other holds 1 for a token.
            additive = dtype.kind == "f" and len(shape) > 2
            array = _padded(np.zeros(shape), _MASKED_OUT) if additive else _padded(np.ones(shape), 0)
        elif dtype.kind == "f":
            array = random.standard_normal(shape)
        elif "position" in name.lower() and shape:
            array = np.broadcast_to(np.arange(shape[-1]), shape)
        else:
            array = random.integers(_table_rows(value) or 2, size=shape)
        feeds[name] = np.array(array, dtype, order="C")
    return feeds


def _dtype_of(value: ir.Value) -> np.dtype:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING):
        raise ConfigError(f"The input '{value.name}' is not a tensor of numbers, and only those can be fed.")
    return np.dtype(np.float32) if value.dtype in HALF_TYPES else value.type.dtype.numpy()


def _is_mask(value: ir.Value) -> bool:
    return "mask" in name_of(value).lower()


def _padded(mask: np.ndarray, masked_out: float) -> np.ndarray:
    """Masks the last third of the last sequence."""
    last = mask[-1] if mask.ndim > 1 else mask
    last[..., mask.shape[-1] - mask.shape[-1] // 3 :] = masked_out
    return mask


def _table_rows(ids: ir.Value) -> int | None:
    """The size of the smallest embedding table that the ids index."""
    rows: list[int | None] = []
    for node, index in ids.uses():
        table = node.inputs[0]
        if op_of(node) in ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze") and index == 0:
            rows.append(_table_rows(node.outputs[0]))
        elif op_of(node) == "Gather" and table is not None and table.const_value is not None:
            rows.append(table.const_value.shape.numpy()[node.attributes.get_int("axis", 0)])
    return min((count for count in rows if count), default=None)
