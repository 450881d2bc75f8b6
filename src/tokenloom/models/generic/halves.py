"""A transformers model in the engine's two halves: from tokens to hidden states, and from any of those to logits."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel


def backbone_of(model: Any) -> nn.Module:
    decoder = model.get_decoder()
    if decoder is model or isinstance(decoder, nn.Linear):  # some name their head "decoder"
        return next(child for child in model.children() if isinstance(child, PreTrainedModel))
    return decoder


def run_backbone(backbone: nn.Module, token_ids: Tensor, positions: Tensor, **keywords: Any) -> Any:
    """Every token goes in as a sequence of its own, so that tokens can meet nowhere but in attention."""
    inputs = {"input_ids": token_ids.long()[:, None], "position_ids": positions.long()[:, None], "use_cache": False}
    return backbone(**inputs | keywords)


def head_of(model: Any, output_class: type) -> nn.Module:
    """A copy of the model, with the same weights, whose backbone only hands on `inputs_embeds` as its result.

    So whatever the model's own `forward` does after the backbone is kept: a scale, a cap, a further layer.
    """
    backbone = backbone_of(model)

    def hand_on(*_: object, inputs_embeds: Tensor, **__: object) -> object:
        return output_class(last_hidden_state=inputs_embeds)

    def copied(module: Any) -> Any:
        if not any(part is backbone for part in module.modules()):
            return module
        twin = copy.copy(module)
        if module is backbone:
            twin.forward = hand_on
        else:
            twin._modules = {name: child and copied(child) for name, child in module._modules.items()}
        return twin

    return copied(model)


def run_head(head: nn.Module, hidden: Tensor) -> Tensor:
    return head(inputs_embeds=hidden[:, None], use_cache=False).logits[:, 0]
