"""Tokenloom's entries in transformers' attention interface.

transformers looks an attention function up by name, and hands it the calling module. So the function that is registered
here only passes the call on, to the handler that `route_attention` left on the model's modules.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

# handler(module, query, key, value, mask, **keywords), from [batch, heads, tokens, size] to tokens before heads.
AttentionHandler = Callable[..., Tensor]

_WITH_MASKS, _WITHOUT_MASKS = "tokenloom_masked", "tokenloom"  # a name with no mask function gets no masks built


def route_attention(model: Any, handler: AttentionHandler, with_masks: bool = False) -> None:
    """From now on, each of the model's attention calls goes to the handler."""
    for module in model.modules():
        module.tokenloom_attention = handler
    model.set_attn_implementation(_WITH_MASKS if with_masks else _WITHOUT_MASKS)


def mask_rule(mask: Tensor | None) -> Callable[..., Tensor] | None:
    """`rule(batch, head, query, key)`, which defines a mask at any length. None if the model has altered the mask."""
    return getattr(mask, "tokenloom_rule", None)


def _attention(module: nn.Module, *tensors: Tensor | None, **keywords: Any) -> tuple[Tensor, None]:
    handler: Any = module.tokenloom_attention
    names = ("query", "key", "value", "attention_mask")[len(tensors) :]
    return handler(module, *tensors, *(keywords.pop(name, None) for name in names), **keywords), None


def _mask(**arguments: Any) -> Tensor:
    mask = AttentionMaskInterface()["eager"](**arguments)
    if mask is not None:
        mask.tokenloom_rule = arguments["mask_function"]
    return mask


AttentionInterface.register(_WITH_MASKS, _attention)
AttentionInterface.register(_WITHOUT_MASKS, _attention)
AttentionMaskInterface.register(_WITH_MASKS, _mask)
