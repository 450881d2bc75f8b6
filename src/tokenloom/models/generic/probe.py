"""Finds out, by running it, whether the engine can serve a transformers model exactly.

The engine sends each token through the model on its own, with its position, and answers the attention calls from the KV
cache. The probe runs a short sequence as transformers does, and then in that way with the recorded attention results.
A convolution, a recurrent state, or positions from anywhere but `position_ids` make the two differ.
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from tokenloom.models.generic.calls import AttentionCall, UnsupportedError, eager_attention, read_call
from tokenloom.models.generic.halves import backbone_of, head_of, run_backbone, run_head
from tokenloom.models.generic.interface import route_attention

_TOKENS = 12


class Findings(NamedTuple):
    calls: list[AttentionCall]  # in the order of a forward pass
    head: nn.Module
    waits_for_device: bool  # so it cannot be captured in a CUDA graph


class _Recorded(NamedTuple):
    inputs: list[Tensor]  # queries, keys and values, each [tokens, heads, size]
    output: Tensor


class _LongPast(DynamicCache):
    """An empty cache that claims a past. A model that reads positions from a cache's length gives itself away."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *_: object, **__: object) -> int:
        return self._length


@torch.inference_mode()
def probe(model: Any, vocab_size: int, context: int) -> Findings:
    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randint(vocab_size, (min(_TOKENS, context),), generator=generator).to(model.device)
    positions = torch.arange(len(token_ids), device=model.device)
    model.set_attn_implementation("eager")
    expected = model(input_ids=token_ids[None], use_cache=False).logits[0]
    calls, records = _record(model, token_ids, context)
    if not calls:
        raise UnsupportedError("it has no layer that uses transformers' attention interface")

    output, difference = _replay(model, records, token_ids, positions)
    head = head_of(model, type(output))
    if not _is_small(max(difference, _difference(run_head(head, output[0][:, 0]), expected)), model.dtype):
        raise UnsupportedError("its tokens meet outside attention, or it does not take positions from position_ids")

    positions[-1] = context - 1
    if not _is_small(_replay(model, records, token_ids, positions)[1], model.dtype):
        raise UnsupportedError(
            "its positions are encoded by the length of the whole sequence. A lower --max-model-len may avoid that"
        )
    is_renamed = "cache" in inspect.signature(backbone_of(model).forward).parameters  # in later transformers
    with_past = {"cache" if is_renamed else "past_key_values": _LongPast(context - 1), "use_cache": True}
    if not _is_small(_replay(model, records, token_ids, positions, **with_past)[1], model.dtype):
        raise UnsupportedError("it takes positions from the length of transformers' own cache")
    return Findings(calls, head, _waits_for_device(model, head, records, token_ids, positions))


def _record(model: Any, token_ids: Tensor, context: int) -> tuple[list[AttentionCall], list[_Recorded]]:
    calls, records = [], []

    def record(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **keywords: Any) -> Tensor:
        calls.append(read_call(module, query, key, value, mask, context, **keywords))
        if query.shape[0] != 1 or query.shape[2] != len(token_ids):
            raise UnsupportedError("its attention is not over the sequence's tokens")
        output, _ = eager_attention(module)(module, query, key, value, mask, **keywords)
        records.append(_Recorded([x[0].transpose(0, 1).clone() for x in (query, key, value)], output[0].clone()))
        return output

    route_attention(model, record, with_masks=True)
    model(input_ids=token_ids[None], use_cache=False)
    return calls, records


def _replay(
    model: Any, records: list[_Recorded], token_ids: Tensor, positions: Tensor, **arguments: Any
) -> tuple[Any, float]:
    """The backbone's output, and how far the inputs of attention are from those recorded, at the worst call."""
    waiting = list(reversed(records))
    differences: list[float] = []

    def replay(module: nn.Module, *tensors: Tensor, **keywords: Any) -> Tensor:
        if not waiting:
            raise UnsupportedError("its attention calls depend on the sequence's length")
        record = waiting.pop()
        differences.extend(_difference(x[:, :, 0], then) for x, then in zip(tensors, record.inputs, strict=False))
        return record.output[:, None].clone()

    route_attention(model, replay)
    output = run_backbone(backbone_of(model), token_ids, positions, **arguments)
    if waiting:
        raise UnsupportedError("its attention calls depend on the sequence's length")
    return output, max(differences)


def _difference(ours: Tensor, theirs: Tensor) -> float:
    """The median over the tokens: in 16 bits, rounding may send a single token to other experts."""
    if ours.shape != theirs.shape:
        return torch.inf
    ours, theirs = ours.flatten(1).float(), theirs.flatten(1).float()
    if not theirs.isfinite().all():
        raise UnsupportedError("it gives NaN or infinite values in transformers itself, in this dtype")
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)
    return float(errors.nan_to_num(torch.inf).median())


def _is_small(difference: float, dtype: torch.dtype) -> bool:
    return difference <= max(1e-4, 2 * torch.finfo(dtype).eps)


def _waits_for_device(model: Any, head: Any, records: list[_Recorded], token_ids: Tensor, positions: Tensor) -> bool:
    if model.device.type != "cuda":
        return False
    outputs = iter(records)
    route_attention(model, lambda *_, **__: next(outputs).output[:, None])
    with _synchronizations() as seen:
        run_head(head, run_backbone(backbone_of(model), token_ids, positions)[0][:, 0])
    return any("synchroniz" in str(warning.message) for warning in seen)


@contextmanager
def _synchronizations() -> Iterator[list[warnings.WarningMessage]]:
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        seen.clear()  # its notice that the mode is a prototype
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode(usual)
