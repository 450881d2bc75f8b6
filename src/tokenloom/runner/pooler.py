"""The pooler: from a prompt's hidden states to its embedding or score."""

from collections.abc import Sequence

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.core.protocol import PoolingInfo
from tokenloom.kernels.batch import Batch
from tokenloom.loading.pooling import Dense, Pooling
from tokenloom.parallel.executor import Executor
from tokenloom.quant.source import TensorSource
from tokenloom.runner.slots import Slots
from tokenloom.scheduler.step_plan import PrefillChunk

_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


class Pooler:
    """Modes that read every token keep a running value in each slot, so a prompt may come in chunks."""

    def __init__(self, pooling: Pooling, executor: Executor, slots: Slots, width: int, source: TensorSource) -> None:
        self._pooling = pooling
        self._executor = executor
        self._upload, device = slots.transfers.upload, slots.transfers.device
        modes = [mode for mode in pooling.modes if mode != "lasttoken"]
        self._running = {mode: torch.zeros(slots.count, width, device=device) for mode in modes}
        self._layers, size = nn.Sequential(), len(pooling.modes) * width
        for dense in pooling.dense:
            linear = _dense_layer(dense, size)
            self._layers.extend([linear, _ACTIVATIONS[dense.activation]()])
            size = linear.out_features
        if pooling.scores and not pooling.score_token_ids:
            self._layers.append(_score_layer(source, width))
        self._layers.to(device).requires_grad_(False)
        self.has_weights = len(self._layers) > 0
        self.info = PoolingInfo(
            scores=pooling.scores,
            size=1 if pooling.scores else size,
            normalize=pooling.normalize,
            reads="all" if modes else "last",
        )

    def pool(self, chunks: Sequence[tuple[PrefillChunk, int]], hidden: Tensor, batch: Batch) -> Tensor | None:
        """Takes chunks, each with its first row of `hidden`. Gives a float32 row for each that ends its prompt."""
        for chunk, first in chunks if self._running else ():
            self._accumulate(chunk, self._executor.final_norm(hidden[first : first + len(chunk.token_ids)]).float())
        ends = [(chunk.slot, first + len(chunk.token_ids) - 1, chunk.end) for chunk, first in chunks if chunk.is_last]
        if not ends:
            return None
        slots, rows, lengths = self._upload(list(zip(*ends, strict=True)))
        last = hidden.index_select(0, rows)
        if self._pooling.score_token_ids:
            logits = self._executor.head(last, batch)
            yes, *no = (logits[:, token_id, None].float() for token_id in self._pooling.score_token_ids)
            return yes - no[0] if no else yes
        lengths = lengths[:, None].float()
        totals = {"mean": lengths, "mean_sqrt_len_tokens": lengths.sqrt(), "weightedmean": lengths * (lengths + 1) / 2}
        parts = [
            self._running[mode][slots] / totals.get(mode, 1.0)
            if mode in self._running
            else self._executor.final_norm(last).float()
            for mode in self._pooling.modes
        ]
        return self._layers(torch.cat(parts, 1))

    def _accumulate(self, chunk: PrefillChunk, states: Tensor) -> None:
        """Such a prompt never hits the prefix cache, so it starts at position 0, also after preemption."""
        for mode, running in self._running.items():
            if mode == "cls":
                value = running[chunk.slot] if chunk.start else states[0]
            elif mode == "max":
                value = torch.maximum(running[chunk.slot], states.amax(0)) if chunk.start else states.amax(0)
            else:
                weights = torch.arange(chunk.start + 1, chunk.end + 1, device=states.device)[:, None]
                value = (states * weights if mode == "weightedmean" else states).sum(0)
                value = running[chunk.slot] + value if chunk.start else value
            running[chunk.slot] = value


def _dense_layer(dense: Dense, inputs: int) -> nn.Linear:
    if dense.activation not in _ACTIVATIONS:
        raise ModelError(f"{dense.weights.parent} has the activation {dense.activation}, which is not supported.")
    try:
        saved = {name.removeprefix("linear."): tensor for name, tensor in load_file(dense.weights).items()}
        linear = nn.Linear(inputs, len(saved["weight"]), "bias" in saved)
        linear.load_state_dict(saved)
    except Exception as error:  # safetensors' own, a missing key or a wrong shape
        raise ModelError(f"{dense.weights} does not hold a linear layer of {inputs} inputs.") from error
    return linear


def _score_layer(source: TensorSource, width: int) -> nn.Linear:
    if "score.weight" in source and (labels := source.header("score.weight").shape[0]) != 1:
        raise ModelError(f"This classifier has {labels} labels. Only a model with one, such as a reranker, is served.")
    linear = nn.Linear(width, 1, "score.bias" in source)
    linear.load_state_dict({name: source.read(f"score.{name}", *x.shape) for name, x in linear.named_parameters()})
    return linear
