"""Traces the original model at a few sizes. The shapes seen guide the plan, and the outputs judge the result."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tokenloom.core.errors import ModelError
from tokenloom.onnx.errors import ShardingError
from tokenloom.onnx.formats.files import Arrays
from tokenloom.onnx.formats.graphs import name_of, op_of
from tokenloom.onnx.runtime import feeds as inputs
from tokenloom.onnx.runtime.feeds import BATCH, Sizes
from tokenloom.onnx.runtime.program import Program, UnloadableError

_MOST_REMEMBERED_INTEGERS = 64
_IMAGE_AXIS = re.compile("height|width|^[hw]$")


@dataclass(frozen=True)
class Sample:
    """One run of the original, with every tensor's shape and dtype."""

    feeds: Arrays
    outputs: list[Any]
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, np.dtype]
    integers: dict[str, list[int]]  # the small integer tensors: shapes, axes and bounds

    def describe(self) -> str:
        return ", ".join(f"{name} {list(array.shape)}" for name, array in self.feeds.items())


def trace(program: Program, feeds: Arrays) -> Sample:
    """Runs the model once, and records what each tensor was."""
    sample = Sample(feeds, [], {}, {}, {})

    def remember(name: str, tensor: Any) -> None:
        if isinstance(tensor, np.ndarray):
            sample.shapes[name], sample.dtypes[name] = tensor.shape, tensor.dtype
            if tensor.dtype.kind == "i" and tensor.size <= _MOST_REMEMBERED_INTEGERS:
                sample.integers[name] = tensor.ravel().tolist()

    for name, array in feeds.items():
        remember(name, array)
    for name, value in program.model.graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        sample.shapes[name], sample.dtypes[name] = tuple(tensor.shape.numpy()), tensor.dtype.numpy()
        if tensor.size <= _MOST_REMEMBERED_INTEGERS:
            remember(name, tensor.numpy())
    sample.outputs.extend(program.run(feeds, remember))
    for value, output in zip(program.model.graph.outputs, sample.outputs, strict=True):
        if isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.size and np.isnan(output).all():
            raise ShardingError(f"its output '{name_of(value)}' is all NaN")
    return sample


def take_samples(model: ir.Model, nb_rank: int, given: Arrays | None) -> list[Sample]:
    """A first run, one with another batch and length, and one at a length that does not divide, where each can run."""
    graph, program = model.graph, Program(model)
    failures: list[ShardingError] = []

    def first_that_runs(candidates: Iterable[Arrays]) -> Sample | None:
        for candidate in candidates:
            try:
                return trace(program, candidate)
            except UnloadableError as error:
                raise ModelError(f"ONNX Runtime cannot load the original model, which must be run: {error}") from None
            except ShardingError as error:
                failures.append(error)
        return None

    if given is None:
        first = first_that_runs(inputs.invent(graph, sizes) for sizes in _distinct(_guesses(graph, nb_rank)))
        first = first and _lengthened(graph, first, 2 * nb_rank, first_that_runs)
    else:
        first = first_that_runs([inputs.conform(graph, given)])
    if first is None:
        which = "the given inputs" if given else "invented inputs (give real ones with --inputs FILE.npz)"
        raise ModelError(f"ONNX Runtime cannot run the original model on {which}: {failures[0]}")

    samples = [first]
    varied_inputs = {} if given is None else inputs.varied_inputs(graph, first.feeds)
    if varied_inputs and (varied := first_that_runs([first.feeds | varied_inputs])):
        samples.append(varied)
    feeds = samples[-1].feeds
    base = inputs.sizes_of(graph, first.feeds)

    def add_sample(candidates: Iterable[Sizes]) -> None:
        fresh = _distinct(candidates, [inputs.sizes_of(graph, sample.feeds) for sample in samples])
        sample = first_that_runs(
            inputs.invent(graph, sizes) if given is None else inputs.resize(graph, feeds, sizes) for sizes in fresh
        )
        samples.extend([sample] if sample else [])

    add_sample(_even_sizes(base, nb_rank))
    add_sample(_uneven_sizes(base, nb_rank))
    if {_most_queries(graph, sample) for sample in samples} == {_most_queries(graph, first)} != {0}:
        # A stride swallowed those small steps.
        add_sample([_consistent(base | {axis: -(-base[axis] // 2) for axis in _lengths(base)})])
    return samples


def _most_queries(graph: ir.Graph, sample: Sample) -> int:
    """The number of tokens in the longest attention layer; 0 if there is none."""
    shapes = (sample.shapes.get(name_of(n.outputs[0]), ()) for n in graph if op_of(n) in ("Softmax", "Attention"))
    return max((shape[-2] for shape in shapes if len(shape) > 2), default=0)


def _lengthened(
    graph: ir.Graph, sample: Sample, tokens: int, first_that_runs: Callable[[Iterable[Arrays]], Sample | None]
) -> Sample:
    """Doubles the inputs until every rank has tokens: a strided front end makes just one of 400 audio samples."""
    # An unnamed leading axis is taken for the batch, and may hold the tokens.
    for axes in (_lengths(inputs.sizes_of(graph, sample.feeds)), [BATCH]):
        while 0 < (queries := _most_queries(graph, sample)) < tokens:
            sizes = inputs.sizes_of(graph, sample.feeds)
            doubled = _consistent({axis: size * (2 if axis in axes else 1) for axis, size in sizes.items()})
            longer = first_that_runs(inputs.invent(graph, fresh) for fresh in _distinct([doubled], [sizes]))
            if longer is None or _most_queries(graph, longer) <= queries:
                break
            sample = longer
    return sample


def _lengths(sizes: Sizes) -> list[str]:
    return [axis for axis in sizes if axis != BATCH and "channel" not in axis.lower()]


def _guesses(graph: ir.Graph, nb_rank: int) -> Iterator[Sizes]:
    """Small sizes first. An axis may be declared dynamic and still have to match a table or a mask in the graph."""
    axes = inputs.dynamic_axes(graph)
    short = nb_rank * max(2, -(-8 // nb_rank))
    in_graph = _sizes_written_in(graph)
    for batch in (2, 1):
        # Axes of different names get different sizes if they can, so that none is mistaken for another.
        for length, step in [(short, nb_rank), *((length, 0) for length in (short, *in_graph[:16], 224, 512, 1))]:
            sizes = {axis: length + step * index for index, axis in enumerate(a for a in axes if a != BATCH)}
            for axis in sizes:
                if "channel" in axis.lower():
                    sizes[axis] = 3
                elif _IMAGE_AXIS.search(axis.lower()) and step:
                    sizes[axis] = 64
            yield _consistent(sizes | ({BATCH: batch} if BATCH in axes else {}))


def _sizes_written_in(graph: ir.Graph) -> list[int]:
    """The weights' sizes, and the integers that tracing left in Reshapes."""
    sizes: set[int] = set()
    for value in graph.initializers.values():
        tensor = value.const_value
        assert tensor is not None
        sizes.update(tensor.shape.numpy())
        if tensor.dtype == ir.DataType.INT64 and tensor.size <= _MOST_REMEMBERED_INTEGERS:
            sizes.update(tensor.numpy().ravel().tolist())
    return sorted(size for size in sizes if 1 < size <= 1024)


def _even_sizes(base: Sizes, nb_rank: int) -> Iterator[Sizes]:
    longest = max((size for axis, size in base.items() if axis != BATCH), default=0)
    batch = 3 if base.get(BATCH) == 2 else 2
    for changed in ({BATCH: batch} if BATCH in base else {}, {}):
        for step in (nb_rank, -nb_rank, 32, longest):  # a model with windows or strides needs a larger step
            yield from _moved(base | changed, step)
        yield base | changed


def _uneven_sizes(base: Sizes, nb_rank: int) -> Iterator[Sizes]:
    lengths = [size for axis, size in base.items() if axis != BATCH]
    if lengths:
        for step in (1, -1):
            yield from _moved(base, step if lengths[0] % nb_rank == 0 else step * (nb_rank - lengths[0] % nb_rank))


def _moved(base: Sizes, step: int) -> Iterator[Sizes]:
    """All lengths moved together, then each alone."""
    lengths = _lengths(base)
    for moved in [lengths, *([axis] for axis in lengths)] if lengths else []:
        if all(base[axis] + step > 0 for axis in moved):
            yield _consistent(base | {axis: base[axis] + step for axis in moved})


def _consistent(sizes: Sizes) -> Sizes:
    """The sizes with each axis that is named as a sum or a total set to that sum, as for a decoder's mask."""
    totals = [axis for axis in sizes if "+" in axis or "total" in axis.lower()]
    parts = [axis for axis in sizes if axis != BATCH and axis not in totals]
    for total in totals:
        terms = [term.strip() for term in total.split("+")]
        if all(term in parts for term in terms):
            sizes[total] = sum(sizes[term] for term in terms)
        elif len(parts) == 2:
            sizes[total] = sum(sizes[part] for part in parts)
    return sizes


def _distinct(candidates: Iterable[Sizes], known: Iterable[Sizes] = ()) -> Iterator[Sizes]:
    seen = list(known)
    for sizes in candidates:
        if sizes not in seen:
            seen.append(sizes)
            yield sizes
