"""Stage 4: compares a sharded model's ranks with the original, and finds the first tensor that differs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from tokenloom.core.errors import ConfigError
from tokenloom.onnx.analysis.samples import Sample
from tokenloom.onnx.errors import ShardingError, VerificationError
from tokenloom.onnx.formats.files import Arrays
from tokenloom.onnx.formats.graphs import SMALL_BYTES, label_of, name_of
from tokenloom.onnx.formats.trt_ops import UnevenScatterError
from tokenloom.onnx.runtime.program import HALF_TYPES, Program
from tokenloom.onnx.runtime.sharded_model import ShardedModel

TOLERANCE = 1e-4
_MASK_MAGNITUDE = 1e4  # values this large are masks, and say nothing about a tensor's scale
_ROUNDING_SPREAD = 10  # how far apart the largest errors of two roundings may lie
_MOST_KEPT_BYTES = 64 << 20  # of one tensor, while looking for the first that differs


@dataclass(frozen=True)
class Verification:
    """The result of a verification that passed. `input_shapes` has one entry for each run."""

    nb_rank: int
    max_error: float
    input_shapes: tuple[dict[str, tuple[int, ...]], ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        runs = ("; ".join(f"{name} {list(shape)}" for name, shape in run.items()) for run in self.input_shapes)
        head = f"Verified on {self.nb_rank} ranks: the largest difference is {self.max_error:.1e}, at these inputs:"
        return "\n".join([head, *(f"  {run}" for run in runs), *(f"Note: {note}" for note in self.notes)])


def check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance < np.inf:
        raise ConfigError(f"The tolerance must be a finite number of at least 0, not {tolerance}.")


def compare(original: ir.Model, samples: Sequence[Sample], sharded: ShardedModel, tolerance: float) -> Verification:
    """Raises `VerificationError` unless every rank's outputs match on every sample."""
    order = _match_interface(original.graph, sharded.graph)
    notes = []
    if [sharded.graph.outputs[index].name for index in order] != [value.name for value in original.graph.outputs]:
        notes.append("the outputs were renamed, and are matched by position.")
    max_error, passed, uneven = 0.0, [], []
    for sample in samples:
        try:
            outputs = sharded.simulate(sample.feeds)
        except ShardingError as error:
            # Polygraphy's files never pad, and do not claim to run at a length that does not divide.
            if isinstance(error, UnevenScatterError) and not sharded.is_ours:
                uneven.append(f"the ranks cannot run at {sample.describe()}: {error}")
                continue
            raise _diagnosed(f"the ranks cannot run: {error}", original, sample, sharded, tolerance) from None
        for rank, results in enumerate(outputs):
            for value, expected, index in zip(original.graph.outputs, sample.outputs, order, strict=True):
                if mismatch := _mismatch(expected, results[index], tolerance):
                    symptom = f"the output '{value.name}' of rank {rank} {mismatch}."
                    symptom += _rounding_remark(original, sample, value, results[index])
                    raise _diagnosed(symptom, original, sample, sharded, tolerance)
                max_error = max(max_error, _largest_error(expected, results[index]))
        passed.append({name: array.shape for name, array in sample.feeds.items()})
    if not passed:
        raise VerificationError(uneven[0])
    return Verification(sharded.nb_rank, max_error, tuple(passed), (*notes, *uneven))


def _match_interface(original: ir.Graph, sharded: ir.Graph) -> list[int]:
    """Where each of the original's outputs is among the sharded graph's."""
    inputs, sharded_inputs = ([name_of(value) for value in graph.inputs] for graph in (original, sharded))
    outputs, sharded_outputs = ([name_of(value) for value in graph.outputs] for graph in (original, sharded))
    if not set(sharded_inputs) <= set(inputs):
        raise VerificationError(f"the original takes the inputs {inputs}, and the ranks take {sharded_inputs}.")
    if len(outputs) != len(sharded_outputs):
        raise VerificationError(f"the original has the outputs {outputs}, and the ranks have {sharded_outputs}.")
    if set(outputs) == set(sharded_outputs):
        return [sharded_outputs.index(name) for name in outputs]
    return list(range(len(outputs)))


def _errors(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    same = (expected == actual) | ((expected != expected) & (actual != actual))
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(np.subtract(expected, actual, dtype=np.result_type(expected, np.float32)))
    return np.where(same, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))


def _largest_error(expected: Any, actual: Any) -> float:
    if isinstance(expected, list):
        return max(map(_largest_error, expected, actual), default=0.0)
    return float(_errors(expected, actual).max(initial=0)) if expected.dtype.kind == "f" else 0.0


def _mismatch(expected: Any, actual: Any, tolerance: float) -> str | None:
    """How `actual` differs from `expected` beyond the tolerance, or None."""
    if isinstance(expected, list) or isinstance(actual, list):
        if type(expected) is not type(actual) or len(expected) != len(actual):
            return "is not a sequence of the original's length"
        return next(filter(None, map(partial(_mismatch, tolerance=tolerance), expected, actual)), None)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return f"is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
    if expected.dtype.kind != "f":
        wrong = np.count_nonzero(expected != actual)
        return f"differs in {wrong} of {expected.size} values" if wrong else None
    # The tolerance is absolute for values up to 10. It shrinks for a tensor of small values, which would always pass,
    # and grows for large ones, where float32 itself is coarser.
    magnitudes = np.nan_to_num(np.abs(expected), nan=0, posinf=0)
    ordinary = magnitudes[magnitudes < _MASK_MAGNITUDE]
    scale = min(ordinary.max(), max(1.0, ordinary.mean())) if ordinary.size else 1.0
    limits = tolerance * np.maximum(scale, magnitudes / 10)
    errors = _errors(expected, actual)
    return f"differs by up to {errors.max():.2g}" if (errors > limits).any() else None


def _rounding_remark(original: ir.Model, sample: Sample, output: ir.Value, actual: Any) -> str:
    """A remark for the error message, if the mismatch is no larger than the original's own rounding noise.

    TP sums in another order, and a trained model can amplify that beyond the tolerance. The user must judge.
    """
    index = original.graph.outputs.index(output)
    expected = sample.outputs[index]
    with suppress(ShardingError):
        if _is_comparable(expected, actual):
            rerun = Program(_with_other_rounding(original)).run(sample.feeds)[index]
            noise = _largest_error(expected, rerun) if _is_comparable(expected, rerun) else 0.0
            if 0 < _largest_error(expected, actual) <= _ROUNDING_SPREAD * noise < np.inf:
                return (
                    f" This may be rounding: the original itself moves by {noise:.2g} when its weights change in "
                    "their last bit. To accept that, raise --tolerance."
                )
    return ""


def _with_other_rounding(model: ir.Model) -> ir.Model:
    """A copy of the model in which about half of the weights are one float32 step nearer to zero.

    The changed weights are made when they are read, and never held.
    """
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


def _is_comparable(expected: Any, actual: Any) -> bool:
    return isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray) and expected.shape == actual.shape


def _diagnosed(
    symptom: str, original: ir.Model, sample: Sample, sharded: ShardedModel, tolerance: float
) -> VerificationError:
    """An error that names the first tensor that differs, found by running both models again."""
    whole: Arrays = {}
    pieces: list[Arrays] = [{} for _ in range(sharded.nb_rank)]
    Program(original).run(sample.feeds, partial(_keep, whole))
    with suppress(ShardingError):  # what the ranks computed before they failed is what is wanted
        sharded.simulate(sample.feeds, [partial(_keep, kept) for kept in pieces])
    reason = f"at {sample.describe()}, {symptom}"
    for node in original.graph:
        for name in map(name_of, node.outputs):
            if name in whole and all(name in kept for kept in pieces):
                joined = _ways_to_join([kept[name] for kept in pieces], whole[name].shape)
                if all(_mismatch(whole[name], candidate, tolerance) for candidate in joined):
                    return VerificationError(
                        f"the first tensor that differs is '{name}', from {label_of(node)}; {reason}"
                    )
    return VerificationError(reason)


def _keep(kept: Arrays, name: str, tensor: Any) -> None:
    # Integers are left out: a rank's shapes may rightly differ from the original's.
    if isinstance(tensor, np.ndarray) and tensor.dtype.kind == "f" and tensor.nbytes <= _MOST_KEPT_BYTES:
        kept[name] = tensor


def _ways_to_join(pieces: Sequence[np.ndarray], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """The whole tensors that the ranks' pieces could stand for: as copies, as terms of a sum, or as cuts."""
    distinct = [p for i, p in enumerate(pieces) if i == 0 or not np.array_equal(p, pieces[i - 1], equal_nan=True)]
    if any(piece.ndim != len(shape) for piece in pieces):
        return
    cut_axes = {axis for piece in pieces for axis, size in enumerate(piece.shape) if size != shape[axis]}
    if not cut_axes:
        with np.errstate(over="ignore", invalid="ignore"):  # masks
            total = np.sum(pieces, axis=0)
        yield total
        if len(distinct) == 1:
            yield pieces[0]
    elif len(cut_axes) == 1 and all(piece.size for piece in pieces):
        [axis] = cut_axes
        common = int(np.gcd.reduce([shape[axis], *(piece.shape[axis] for piece in pieces)]))
        # The axis may hold several runs that are each cut, as in [batch * tokens] or a fused Q, K and V.
        for runs in (count for count in range(1, common + 1) if common % count == 0):
            for parts in (pieces, distinct):
                unfolded = [part.reshape(*shape[:axis], runs, -1, *shape[axis + 1 :]) for part in parts]
                joined = np.concatenate(unfolded, axis + 1)
                if joined.shape[axis + 1] * runs >= shape[axis]:
                    yield joined.take(range(shape[axis] // runs), axis + 1).reshape(shape)
