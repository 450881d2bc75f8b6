"""What one of a model's attention calls computes, and whether the paged kernels compute the same."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenloom.models.generic.interface import mask_rule

# A window is read from the mask, as eager attention does. Any other keyword that is set may change the result.
_KNOWN_KEYWORDS = {"scaling", "s_aux", "sliding_window", "is_causal", "position_ids", "cache_position", "return_dict"}


class UnsupportedError(Exception):
    """What a model does that the generic path cannot honour, as the end of a sentence about the model."""


class AttentionCall(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None = None
    sinks: Tensor | None = None


def eager_attention(module: nn.Module) -> Callable[..., tuple[Tensor, Any]]:
    """The plain attention function of the module's own family, which defines what it means."""
    function = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if function is None:
        raise UnsupportedError(f"{type(module).__name__} has no plain attention function to check ours against")
    return function


def read_call(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, context: int, **keywords: Any
) -> AttentionCall:
    """From one call on a single sequence. `context` is the longest that will be served."""
    for name, setting in keywords.items():
        if name not in _KNOWN_KEYWORDS and (isinstance(setting, Tensor) or setting):
            raise UnsupportedError(f"its attention uses {name}")
    if query.ndim != 4 or query.shape[2] != key.shape[2] or key.shape[:3] != value.shape[:3]:
        raise UnsupportedError("its attention reads something other than one key and value for each token")
    scale = keywords.get("scaling") or query.shape[3] ** -0.5
    sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
    call = AttentionCall(*sizes, float(scale), _window(mask, context), keywords.get("s_aux"))
    _check_arithmetic(module, call, mask, query.shape[2], keywords)
    return call


def _window(mask: Tensor | None, context: int) -> int | None:
    rule = mask_rule(mask)
    if mask is None or rule is None:
        raise UnsupportedError("its attention is not causal" if mask is None else "it computes attention masks itself")
    keys, zero = torch.arange(context, device=mask.device), torch.zeros((), dtype=torch.long, device=mask.device)
    seen = {query: rule(zero, zero, zero + query, keys) for query in (0, context // 2, context - 2, context - 1)}
    window = int(seen[context - 1].sum())
    for query, visible in seen.items():
        if not torch.equal(visible, (keys <= query) & (keys > query - window)):
            raise UnsupportedError("its attention mask is neither causal nor a sliding window")
    return window if window < context else None


def _check_arithmetic(module: nn.Module, call: AttentionCall, mask: Any, tokens: int, keywords: dict[str, Any]) -> None:
    """On random inputs in float32. Scores from small to large show a sink and a cap alike."""
    generator = torch.Generator().manual_seed(0)
    shapes = (call.heads, call.key_size), (call.kv_heads, call.key_size), (call.kv_heads, call.value_size)
    query, key, value = (torch.randn(1, n, tokens, size, generator=generator).to(mask.device) for n, size in shapes)
    query *= torch.logspace(-1, 1.5, tokens, device=mask.device)[:, None] / (call.scale * call.key_size**0.5)
    theirs, _ = eager_attention(module)(module, query, key, value, mask.float(), **keywords)

    key, value = (x.repeat_interleave(call.heads // call.kv_heads, 1) for x in (key, value))
    scores = query @ key.mT * call.scale + mask
    total = scores.logsumexp(-1, keepdim=True)
    if call.sinks is not None:
        total = torch.logaddexp(total, call.sinks.float().view(-1, 1, 1))
    ours = ((scores - total).exp() @ value).transpose(1, 2)
    if theirs.shape != ours.shape or not torch.allclose(theirs.float(), ours, atol=2e-3):
        raise UnsupportedError("its attention is not a plain softmax of scaled dot products")
