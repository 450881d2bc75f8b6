"""The vision tower and its projector: transformers' own modules, loaded through the weight map."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from tokenloom.core.errors import ModelError
from tokenloom.core.slices import Slice
from tokenloom.kernels.matrix import Matrix
from tokenloom.layers.base import Layer
from tokenloom.layers.bidirectional import ANY_LENGTH_BACKENDS
from tokenloom.layers.pieces import MatrixPiece, Piece, TensorPiece
from tokenloom.loading.config_fields import transformers_config
from tokenloom.loading.weight_map import WeightMap
from tokenloom.quant.scheme import Scheme
from tokenloom.quant.source import TensorSource

_PARTS = ("visual", "vision_tower", "vision_model", "embed_vision", "multi_modal_projector", "connector")
# A prefix in transformers' modules, and another that checkpoints have for it.
_RENAMED = (
    ("vision_tower.vision_model.", "vision_tower."),
    ("vision_tower.", "vision_tower.vision_model."),
    ("embed_vision.multimodal_embedder.", "embed_vision."),
    ("embed_vision.", "vision_embedder."),
)
_DUMMY_MEANS = {"_min": -100.0, "_max": 100.0, "_scale": 1.0}


def has_tower(source: TensorSource) -> bool:
    return any(name.removeprefix("model.").partition(".")[0] in _PARTS for name in source)


class Tower(nn.Module):
    """Turns one picture into embeddings. It is made on the meta device, where it already knows its memory."""

    def __init__(self, model: str, whole: dict[str, Any], hidden_size: int, dtype: torch.dtype) -> None:
        """`whole` is config.json."""
        from transformers import AutoModel

        super().__init__()
        config = transformers_config(whole | {"quantization_config": None, "audio_config": None}, model)
        config.text_config.hidden_size = hidden_size
        with torch.device("meta"):
            self.model = AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa")
        for name in [name for name, _ in self.model.named_children() if name not in _PARTS]:
            delattr(self.model, name)
        if hasattr(self.model, "visual"):
            self.model.visual.patch_embed = _PatchEmbedding(self.model.visual.patch_embed.proj)
        if config.model_type == "mistral3":  # transformers squeezes the result, and would lose a picture's only row
            self.model.multi_modal_projector.register_forward_hook(lambda module, inputs, rows: rows[None])
        self.requires_grad_(False).eval()
        self.hidden_size, self.dtype = hidden_size, dtype
        self._config = config
        self._input_names = set(inspect.signature(self.model.get_image_features).parameters)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))

    def working_bytes(self, tokens: int) -> int:
        """An upper estimate of what encoding a picture of so many tokens holds at once, with input and result."""
        vision, size, model_type = self._config.vision_config, self.dtype.itemsize, self._config.model_type
        patches = math.ceil(tokens * self._patches_per_token())
        pixels = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        levels = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
        ends = (patches * 3 * pixels + tokens * 3 * levels * self.hidden_size) * size
        if model_type == "gemma4_unified":  # it has no layers
            return ends + tokens * 16 * vision.mm_embed_dim * size
        # Rotary and norms work in float32.
        attention, mlp = (
            (24 + 8 * size) * vision.hidden_size,
            (3 * vision.intermediate_size + 4 * vision.hidden_size) * size,
        )
        layers = patches * max(attention, mlp)
        if model_type == "mistral3":  # a dense mask, and every layer's result
            layers += patches * (patches + (vision.num_hidden_layers + 1) * vision.hidden_size) * size
        if model_type == "gemma4":  # it pools by a matrix
            layers += patches * tokens * 16
        return ends + layers

    def _patches_per_token(self) -> float:
        config, vision = self._config, self._config.vision_config
        if config.model_type == "gemma3":
            return (vision.image_size // vision.patch_size) ** 2 / config.mm_tokens_per_image
        names = ("spatial_merge_size", "pooling_kernel_size", "scale_factor")
        return next(getattr(each, name) for each in (config, vision) for name in names if hasattr(each, name)) ** 2

    def allocate(self, device: torch.device) -> None:
        """Tables that follow from the config are computed here. All else waits for `weight_map`."""
        from transformers import PreTrainedModel

        def compute_tables(module: nn.Module, owner: Any) -> None:
            owner = module if isinstance(module, PreTrainedModel) else owner
            if module._non_persistent_buffers_set:
                owner._init_weights(module)
            for child in module.children():
                compute_tables(child, owner)

        self.to_empty(device=device)
        compute_tables(self.model, None)

    def weight_map(self, source: TensorSource, scheme: Scheme | None) -> WeightMap:
        """Under whichever of their names the source has its tensors. Quantised ones are dequantised."""
        return WeightMap([("", _Weights(self.model, source))], scheme, source)

    @torch.inference_mode()
    def encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """[tokens, 1 + deepstack layers, hidden size], from what the image processor made of one picture."""
        if "image_position_ids" in inputs:
            inputs = self._without_padding(inputs["pixel_values"], inputs["image_position_ids"])
        if self._config.model_type in ("idefics3", "smolvlm"):  # transformers drops a tile of zeros as padding
            corners = inputs["pixel_values"][..., 0, 0, 0]
            corners.masked_fill_(corners == 0, torch.finfo(self.dtype).tiny)
        device = next(self.parameters()).device
        with sdpa_kernel(ANY_LENGTH_BACKENDS):
            output = self.model.get_image_features(
                **{name: x.to(device) for name, x in inputs.items() if name in self._input_names}, return_dict=True
            )
        levels = [_rows(level) for level in (output.pooler_output, *(output.get("deepstack_features") or ()))]
        if levels[0].shape[1] != self.hidden_size:
            raise ModelError(f"its embeddings have {levels[0].shape[1]} channels, and the text's {self.hidden_size}")
        return torch.stack(levels, 1).to(self.dtype)

    def _without_padding(self, patches: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """Gemma 4's patches, which then need no mask. Gemma 4 Unified takes each token's patches as one."""
        columns, rows = (positions[0].amax(0) + 1).tolist()
        patches, positions = patches[:, : columns * rows], positions[:, : columns * rows]
        if self._config.model_type == "gemma4_unified":
            side, merged = self._config.vision_config.patch_size, self._config.vision_config.pooling_kernel_size
            grid = patches.reshape(rows // merged, merged, columns // merged, merged, side, side * 3)
            patches = grid.permute(0, 2, 1, 4, 3, 5).reshape(1, columns * rows // merged**2, -1)
            positions = positions.view(rows, columns, 2)[::merged, ::merged].reshape(1, -1, 2) // merged
        return {"pixel_values": patches, "image_position_ids": positions}


class _PatchEmbedding(nn.Module):
    """Qwen's convolution covers exactly one patch. As a GEMM it needs no cuDNN plan for each new size of picture."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.proj = convolution

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    return (features if isinstance(features, Tensor) else torch.cat(list(features))).flatten(0, -2)


class _Weights(Layer):
    """The tower's tensors, as the weight map reads them from one source."""

    def __init__(self, model: nn.Module, source: TensorSource) -> None:
        super().__init__()
        self.model, self._source = model, source

    def pieces(self, name: str) -> Iterator[Piece]:
        matrices = {f"{key}.weight" for key, module in self.model.named_modules() if isinstance(module, nn.Linear)}
        for key, tensor in self.model.state_dict(keep_vars=True).items():
            spellings = [key, *(other + key.removeprefix(own) for own, other in _RENAMED if key.startswith(own))]
            names = [prefix + spelling for spelling in spellings for prefix in ("model.", "")]
            saved = next(filter(self._source.holds, names), names[0])
            if key in matrices:
                yield MatrixPiece(saved, [Slice.whole(size) for size in tensor.shape], Matrix(tensor))
            else:
                is_gain = key.endswith(".weight") and tensor.ndim == 1
                mean = next((mean for end, mean in _DUMMY_MEANS.items() if key.endswith(end)), float(is_gain))
                yield TensorPiece(saved, tensor.shape, tensor, mean=mean)
