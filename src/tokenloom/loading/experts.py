"""The layouts in which checkpoints store a mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.core.slices import Slice
from tokenloom.kernels.matrix import Matrix
from tokenloom.layers.pieces import MatrixPiece, Piece, TensorPiece
from tokenloom.moe.bank import Bank
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import Names
from tokenloom.quant.repack import row_range
from tokenloom.quant.source import TensorSource

_MLP = ("gate_proj", "up_proj", "down_proj")
_UNGATED_STACKS = ("experts.up_proj", "experts.down_proj")


@dataclass(frozen=True)
class ExpertLayout:
    """Where a source keeps the tensors of one MoE layer: experts one by one if it has them so, or else stacked.

    Beside the family's published names it knows those of transformers' modules, which other tools often write.
    """

    layer: MoE
    module_name: str
    source: TensorSource | None

    def _has(self, name: str) -> bool:
        return self.source is not None and self.source.holds(name)

    def _used(self, parts: tuple[str, str, str]) -> tuple[str, ...]:
        """An activation without a gate has no gate matrix."""
        return parts[2 - self.layer.shape.gate.halves :]

    @cached_property
    def _shared(self) -> str:
        names = [f"{self._block}.{name}" for name in (self.layer.shape.names.shared, Names.shared)]
        return next((name for name in names if self._has(f"{name}.up_proj.weight")), names[0])

    @cached_property
    def _block(self) -> str:
        block = self.layer.shape.names.block
        own = self.module_name if block is None else f"{self.module_name.rpartition('.')[0]}.{block}".rstrip(".")
        return self.module_name if self._has(f"{self.module_name}.gate.weight") else own

    @cached_property
    def _router(self) -> str:
        names = [f"{self._block}.{name}" for name in (self.layer.shape.names.router, "gate", "router")]
        return next((name for name in names if self._has(f"{name}.weight")), names[0])

    @cached_property
    def _experts(self) -> str:
        """Where experts are, one by one. Some releases of Gemma 4 have them under vLLM's name."""
        under_moe = f"{self._block}.moe.experts"
        return under_moe if self._has(f"{under_moe}.0.up_proj.weight") else f"{self._block}.experts"

    @cached_property
    def _parts(self) -> tuple[str, ...] | None:
        """The names of an expert's matrices, if experts are stored one by one."""
        known = (self._used(self.layer.shape.names.one_by_one), self._used(_MLP))
        return next((parts for parts in known if self._has(f"{self._experts}.0.{parts[0]}.weight")), None)

    @cached_property
    def _stacks(self) -> list[str]:
        known = [
            [f"{self._block}.{name}" for name in pair]
            for pair in (self.layer.shape.names.stacked, Names.stacked, _UNGATED_STACKS)
        ]
        return next((pair for pair in known if self._has(pair[0])), known[0])

    def routed_matrices(self) -> list[str]:
        """The names that decide the routed experts' format. A config speaks of experts one by one."""
        shape = self.layer.shape
        if self._parts is not None:
            experts = range(shape.routing.experts)
            return [f"{self._experts}.{expert}.{part}.weight" for expert in experts for part in self._parts]
        if self._has(self._stacks[0]):
            return self._stacks
        return [f"{self._experts}.0.{part}.weight" for part in self._used(shape.names.one_by_one)]

    def shared_matrices(self) -> list[str]:
        return [f"{self._shared}.{part}.weight" for part in self._used(_MLP)]

    def pieces(self) -> Iterator[Piece]:
        yield from self._routing()
        shape = self.layer.shape
        for bank in filter(None, (self.layer.bank, self.layer.shared_bank)):
            if self._parts is not None:
                for index, expert in enumerate(bank.routed.own):
                    yield from self._mlp(bank, index, f"{self._experts}.{expert}", self._parts, bank.channels)
            elif len(bank.routed):
                yield from self._interleaved(bank) if shape.names.interleaved else self._stacked(bank)
            for index in range(bank.shared):
                channels = bank.channels.shifted(index * shape.width, shape.shared_width)
                yield from self._mlp(bank, len(bank.routed) + index, self._shared, self._used(_MLP), channels)

    def _routing(self) -> Iterator[Piece]:
        layer, names = self.layer, self.layer.shape.names
        experts, hidden = layer.shape.routing.experts, Slice.whole(layer.router.shape[1])
        router = self._router
        yield MatrixPiece(f"{router}.weight", (Slice.whole(experts), hidden), Matrix(layer.router[:experts]))
        if layer.shape.routing.shared_gate:
            gate = f"{self._block}.{names.shared_gate}.weight"
            yield MatrixPiece(gate, (Slice.whole(1), hidden), Matrix(layer.router[experts:]))
        if layer.router_bias is not None:
            yield TensorPiece(f"{router}.bias", [experts], layer.router_bias[:experts])
        if layer.correction is not None:
            correction = f"{router}.e_score_correction_bias"
            if names.correction is not None and not self._has(correction):
                correction = f"{self._block}.{names.correction}"
            yield TensorPiece(correction, [experts], layer.correction)

    def _mlp(self, bank: Bank, index: int, module: str, parts: tuple[str, ...], channels: Slice) -> Iterator[Piece]:
        hidden, width = Slice.whole(self.layer.shape.hidden_size), len(bank.channels)
        up, down = _select(bank, index)
        for half, part in enumerate(parts[:-1]):
            yield MatrixPiece(f"{module}.{part}.weight", (channels, hidden), row_range(up, half * width, width))
        yield MatrixPiece(f"{module}.{parts[-1]}.weight", (hidden, channels), down)
        if bank.up_bias is not None and index < len(bank.routed):
            for part, target in zip(parts[:2], bank.up_bias[index].view(2, width), strict=True):
                yield TensorPiece(f"{module}.{part}.bias", [channels], target)
        if bank.down_bias is not None and index < len(bank.routed):
            yield TensorPiece(f"{module}.{parts[2]}.bias", [hidden], bank.down_bias[index])

    def _stacked(self, bank: Bank) -> Iterator[Piece]:
        """[experts, 2 * width, hidden] with the gate first, and [experts, hidden, width]."""
        hidden, channels, width = Slice.whole(self.layer.shape.hidden_size), bank.channels, len(bank.channels)
        up, down = _select(bank, slice(len(bank.routed)))
        halves = self.layer.shape.gate.halves
        for half in range(halves):
            rows = channels.shifted(half * channels.total, halves * channels.total)
            yield self._stack_piece(self._stacks[0], (bank.routed, rows, hidden), row_range(up, half * width, width))
        yield self._stack_piece(self._stacks[1], (bank.routed, hidden, channels), down)

    def _stack_piece(self, name: str, dimensions: tuple[Slice, ...], target: Matrix) -> MatrixPiece:
        source, shape = self.source, [dimension.total for dimension in dimensions]
        if self.layer.shape.names.may_be_transposed and source is not None and name in source:
            return MatrixPiece(name, dimensions, target, transposed=list(source.header(name).shape) != shape)
        return MatrixPiece(name, dimensions, target)

    def _interleaved(self, bank: Bank) -> Iterator[Piece]:
        """gpt-oss's stacks: transposed, with gate and up in alternating channels, and with biases."""
        hidden, both, routed = Slice.whole(self.layer.shape.hidden_size), bank.channels.times(2), bank.routed
        (up_name, down_name), (up, down) = self._stacks, _select(bank, slice(len(routed)))
        if up.format is not None and up.format.block_rows > 1:
            raise ModelError(f"{up_name} has gate and up in alternating rows, which cannot share {up.format} scales.")
        yield MatrixPiece(up_name, (routed, both, hidden), up, transposed=True, reorder_rows=_gate_first)
        yield MatrixPiece(down_name, (routed, hidden, bank.channels), down, transposed=True)
        if bank.up_bias is not None:
            yield TensorPiece(f"{up_name}_bias", (routed, both), bank.up_bias[: len(routed)], transform=_gate_first)
        if bank.down_bias is not None:
            yield TensorPiece(f"{down_name}_bias", (routed, hidden), bank.down_bias[: len(routed)])


def _select(bank: Bank, index: int | slice) -> list[Matrix]:
    return [matrix.select(index) for matrix in (bank.experts.up, bank.experts.down)]


def _gate_first(stack: Tensor) -> Tensor:
    return torch.cat([stack[:, ::2], stack[:, 1::2]], 1)
