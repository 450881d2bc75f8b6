"""The weights of a rank's experts, and the ways in which checkpoints store them."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from tokenloom.core.errors import ModelError
from tokenloom.kernels.matrix import MXFP4, Format, Matrix
from tokenloom.kernels.ops.experts import Experts, ExpertsCase
from tokenloom.kernels.ops.quantized import SCALED_LINEAR, QuantizedCase
from tokenloom.layers.base import Site, Slice, Weights
from tokenloom.layers.storage import allocate, fit_blocks, narrow, place, read_matrix
from tokenloom.moe.pipeline import Pipeline
from tokenloom.moe.shape import MoEShape

_Parts = tuple[Matrix, Matrix, Matrix]  # gate, up and down


class Bank:
    """Some routed experts, then `shared` more that are cut from the shared MLP, all in one format.

    As experts that every token chooses, shared ones need no launches of their own. The last is padded with zeros.
    """

    def __init__(
        self, site: Site, shape: MoEShape, routed: Slice, shared: int, channels: Slice, format: Format | None
    ) -> None:
        self._site, self._shape, self._routed, self._channels = site, shape, routed, channels
        count, hidden, width = len(routed) + shared, shape.hidden_size, len(channels)
        if format == MXFP4 and (hidden % 32 or shape.width % 32 or not shape.names.interleaved):
            raise ModelError("mxfp4 is supported for gpt-oss's experts only, with widths that are multiples of 32.")
        if format is not None:
            format = fit_blocks(format, [shape.width], [shape.width] if shared else [])
        self.up, self.up_scales = allocate(site, format, count, 2 * width, hidden)
        self.down, self.down_scales = allocate(site, format, count, hidden, width)
        biased = shape.names.interleaved
        self.up_bias = site.parameter(count, 2 * width) if biased else None
        # Of the ranks whose products are summed, only the first adds the bias.
        self.down_bias = site.parameter(count, hidden) if biased and channels.own.start == 0 else None
        tensors = ("up", "up_scales", "up_bias", "down", "down_scales", "down_bias")
        self.parameters = {name: getattr(self, name) for name in tensors if getattr(self, name) is not None}
        up, down = Matrix(self.up, self.up_scales, format), Matrix(self.down, self.down_scales, format)
        self.experts = Experts(up, down, self.up_bias, self.down_bias, shape.gate)

        case = ExpertsCase(
            experts=count,
            choices=shape.routing.choices,
            hidden_size=hidden,
            width=width,
            format=format,
            bias=biased,
            gate=shape.gate,
            dtype=site.dtype,
        )
        self._dense = None
        if format is not None and format.for_inputs is not None:
            one = QuantizedCase(rows=2 * shape.width, columns=hidden, format=format, gated=True, dtype=site.dtype)
            self._dense = site.kernels.bind(SCALED_LINEAR, one)
        may_round = self._dense is not None and self._dense.is_wanted(2**20)
        self.pipeline = Pipeline(site.kernels, case, may_round)

    def rounds(self, tokens: int) -> bool:
        """Activations are quantised where a dense layer's would be, at one expert's share of the tokens."""
        routing = self._shape.routing
        return self._dense is not None and self._dense.is_wanted(max(1, tokens * routing.top_k // routing.experts))

    def fill(self, weights: Weights, block: str) -> None:
        names, up, down = self._shape.names, self.experts.up, self.experts.down
        for index, parts in self._read(weights, block):
            place(up.select(index), 0, parts[0])
            place(up.select(index), len(self._channels), parts[1])
            place(down.select(index), 0, parts[2])
        if self.up_bias is not None:
            bias = weights.read(f"{block}.{names.stacked[0]}_bias", self._routed, self._channels.times(2))
            self.up_bias.copy_(torch.cat([bias[:, ::2], bias[:, 1::2]], 1))
        if self.down_bias is not None:
            self.down_bias.copy_(weights.read(f"{block}.{names.stacked[1]}_bias", self._routed, self.down.shape[1]))

    def _read(self, weights: Weights, block: str) -> Iterator[tuple[int | slice, _Parts]]:
        names, routed, channels = self._shape.names, self._routed, self._channels
        if f"{block}.experts.0.{names.one_by_one[0]}.weight" in weights:
            for index, expert in enumerate(routed.own):
                yield index, self._read_mlp(weights, f"{block}.experts.{expert}", names.one_by_one, channels)
        elif len(routed):
            read = self._read_interleaved if names.interleaved else self._read_stacked
            yield slice(len(routed)), read(weights, *(f"{block}.{name}" for name in names.stacked))
        for index in range(len(routed), len(self.up)):
            for tensor in self.parameters.values():
                tensor[index].view(torch.uint8).zero_()
            own = _shifted(channels, (index - len(routed)) * channels.total, self._shape.shared_width)
            yield index, self._read_mlp(weights, f"{block}.{names.shared}", ("gate_proj", "up_proj", "down_proj"), own)

    def _matrix(self, weights: Weights, name: str, *dimensions: Slice) -> Matrix:
        return read_matrix(self._site, weights, name, self.experts.up.format, *dimensions)

    def _read_mlp(self, weights: Weights, module: str, parts: tuple[str, str, str], channels: Slice) -> _Parts:
        hidden = Slice.whole(self._shape.hidden_size)
        gate, up = (self._matrix(weights, f"{module}.{part}.weight", channels, hidden) for part in parts[:2])
        return gate, up, self._matrix(weights, f"{module}.{parts[2]}.weight", hidden, channels)

    def _read_stacked(self, weights: Weights, up_name: str, down_name: str) -> _Parts:
        hidden, channels = Slice.whole(self._shape.hidden_size), self._channels
        halves = (_shifted(channels, first, 2 * channels.total) for first in (0, channels.total))
        gate, up = (self._matrix(weights, up_name, self._routed, half, hidden) for half in halves)
        return gate, up, self._matrix(weights, down_name, self._routed, hidden, channels)

    def _read_interleaved(self, weights: Weights, up_name: str, down_name: str) -> _Parts:
        hidden, channels = Slice.whole(self._shape.hidden_size), self._channels
        both = self._read_inputs_first(weights, up_name, channels.times(2), hidden)
        gate, up = (
            Matrix(both.values[:, first::2], None if both.scales is None else both.scales[:, first::2], both.format)
            for first in (0, 1)
        )
        return gate, up, self._read_inputs_first(weights, down_name, hidden, channels)

    def _read_inputs_first(self, weights: Weights, name: str, rows: Slice, columns: Slice) -> Matrix:
        format, own = self.experts.up.format, columns.own
        if format == MXFP4 and f"{name}_blocks" in weights:
            blocks = Slice(columns.total // 32, range(own.start // 32, own.stop // 32))
            values = weights.read_quantized(f"{name}_blocks", torch.uint8, self._routed, rows, blocks, 16)
            scales = weights.read_quantized(f"{name}_scales", torch.uint8, self._routed, rows, blocks)
            return Matrix(values.flatten(2), scales, format)
        if format is not None and format.block_rows > 1:
            raise ModelError(f"{name} has gate and up in alternating rows, which cannot share {format} scales.")
        read = columns if format == MXFP4 else Slice.whole(columns.total)
        plain = weights.read(name, self._routed, read, rows, std=columns.total**-0.5).mT
        return narrow(plain, format, slice(None) if read is columns else slice(own.start, own.stop))


def _shifted(channels: Slice, by: int, total: int) -> Slice:
    own = channels.own
    return replace(channels, total=total, own=range(min(total, own.start + by), min(total, own.stop + by)))
