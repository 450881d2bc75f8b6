"""How each family's decoder takes pictures. The text model is unchanged: they get a second chain of its modules."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from tokenloom.core.errors import ModelError
from tokenloom.layers.base import Site
from tokenloom.layers.pictures import PictureEmbeddings
from tokenloom.models.decoder import Config, partial_rotary

_USUAL_SECTIONS = {"qwen2_5_vl": [16, 24, 24], "qwen3_vl": [24, 20, 20], "qwen3_vl_moe": [24, 20, 20]}
_LATER_SECTIONS = [11, 11, 10]
_USUAL_DEEPSTACK = [8, 16, 24]


@dataclass(frozen=True, kw_only=True)
class Sight:
    """What a decoder does differently for the tokens of a picture."""

    axis_of_pair: tuple[int, ...] = ()  # multi-axis rotary: whether a pair of channels turns by time, row or column
    indexer_block: int = 1  # tokens that an indexer gives the position of their first
    deepstack_layers: int = 0  # after each of the first so many layers, further embeddings are added
    full_layers_look_ahead: bool = True  # in a bidirectional picture; false leaves that to the sliding layers
    window_hides_picture: bool = True  # false: a token sees all of its picture, however far back
    stand_in_id: int | None = None  # the token that other tables, such as the per-layer inputs', are read at

    @classmethod
    def of(cls, whole: dict[str, Any], config: Config) -> "Sight":
        """From config.json, and the text model's config."""
        model_type = whole["model_type"]
        if model_type == "gemma4":
            return cls(full_layers_look_ahead=False, stand_in_id=config.pad_token_id or 0)
        if model_type == "gemma4_unified":
            return cls(window_hides_picture=False)
        if not model_type.startswith("qwen"):
            return cls()
        deepstack = whole["vision_config"].get("deepstack_visual_indexes", _USUAL_DEEPSTACK)
        return cls(
            axis_of_pair=_axis_of_pair(model_type, config),
            indexer_block=getattr(config, "indexer_compress_ratio", None) or 1,
            deepstack_layers=len(deepstack) if model_type.startswith("qwen3_vl") else 0,
        )


def _axis_of_pair(model_type: str, config: Config) -> tuple[int, ...]:
    """Qwen2.5-VL gives each axis a section of the pairs. Later models interleave them, and leave the rest to time."""
    rotary = partial_rotary(config)
    pairs = rotary["rotary_size"] // 2
    sections = rotary["rope"].get("mrope_section") or _USUAL_SECTIONS.get(model_type, _LATER_SECTIONS)
    if len(sections) != 3 or (model_type == "qwen2_5_vl" and sum(sections) != pairs):
        raise ModelError(f"its mrope_section {sections} does not share {pairs} pairs of channels among three axes")
    if model_type == "qwen2_5_vl":
        return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def with_pictures(model: Any, site: Site, sight: Sight) -> nn.Module:
    """The decoder's own modules under their own names, with the stages in which pictures enter."""
    seeing, inner = nn.Module(), nn.Module()
    for name, module in model.model.named_children():
        if name == "layers":
            blocks, module = module, nn.ModuleDict()
            for layer, block in enumerate(blocks):
                module[str(layer)] = block
                if layer < sight.deepstack_layers:
                    module[f"deepstack_{layer}"] = PictureEmbeddings(site, layer + 1)
        inner.add_module(name, module)
        if name == "embed_tokens":
            inner.pictures = PictureEmbeddings(site, 0)
    seeing.model, seeing.lm_head = inner, model.lm_head
    return seeing
