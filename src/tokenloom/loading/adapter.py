"""Reads a PEFT adapter's tensors, under the names of the text model's modules."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.layers.lora import Factors
from tokenloom.loading.adapter_config import AdapterConfig, read_adapter_config
from tokenloom.loading.checkpoint import map_safetensors, unpickle_tensors
from tokenloom.quant.source import FLOATS, TensorSource, unwrapped

_WRAPPERS = re.compile(r"^base_model\.model\.|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<factor>[AB])(\.default)?(\.weight)?")
_TOWER = re.compile(r"(model\.)?(\w*(visual|vision|audio|projector)\w*|connector)\b")
_IN_TRUNK = ("layers.", "embed_tokens", "embeddings", "per_layer_")
_INNER = ".base_layer"
_TIED = {"lm_head.weight": ["model.embed_tokens.weight"], "model.embed_tokens.weight": ["lm_head.weight"]}
_COMPARED_AT_ONCE = 2**22


@dataclass(frozen=True)
class SavedAdapter:
    config: AdapterConfig
    factors: dict[str, Factors]  # of the modules that it changes
    others: dict[str, Tensor]  # whole tensors of the model, such as the embedding that PEFT saves beside its factors


def read_adapter(file: Path, trunk: str, warn: bool) -> SavedAdapter:
    """`trunk` is the name of the module that holds the model's layers."""
    config = read_adapter_config(file.parent, warn)
    tensors = map_safetensors(file) if file.suffix == ".safetensors" else unpickle_tensors(file)
    pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    others = {}
    for key, read in tensors.items():
        name = _WRAPPERS.sub("", str(key))
        if match := _FACTOR.fullmatch(name):
            pairs[match["module"]][match["factor"]] = read()
        else:
            others[_own_name(name.replace(_INNER, ""), trunk)] = read()
    if not pairs:
        raise ModelError(f"{file.name} holds no lora_A or lora_B tensors.")
    factors = {}
    for module, pair in pairs.items():
        target = _target_of(module, config, has_inner=module + _INNER in pairs)
        found = _factors(target, pair, config, is_stack=".experts." in f".{target}" and target != module)
        name = _own_name(target.removesuffix(".weight"), trunk)
        if not is_tower(name) or found.b.any():  # training on text leaves a tower's B at zero
            factors[name] = found
    return SavedAdapter(config, factors, others)


def is_tower(name: str) -> bool:
    return _TOWER.match(name) is not None


def _own_name(name: str, trunk: str) -> str:
    """An adapter may have been trained on the model without its head, or on one that has a vision tower around it."""
    name = unwrapped(name)
    inner = name.removeprefix("model.")
    return f"{trunk}.{inner}" if inner.startswith(_IN_TRUNK) else name


def _target_of(module: str, config: AdapterConfig, has_inner: bool) -> str:
    """The name of the module or parameter that is changed.

    Keys do not name a parameter. PEFT wraps its module once for each, so the experts' first stack is the inner one.
    """
    owner = module.removesuffix(_INNER)
    listed = [
        parameter
        for parameter in ("gate_up_proj", "up_proj", "down_proj", "weight")
        if any(f".{owner}.{parameter}".endswith(f".{target}") for target in config.target_parameters)
    ]
    if not owner.endswith(".experts"):
        return f"{module}.weight" if "weight" in listed else module
    if has_inner or (owner == module and listed == ["down_proj"]):
        return f"{owner}.down_proj"
    return f"{owner}.{next(iter(listed), 'gate_up_proj')}"


def _factors(name: str, pair: dict[str, Tensor], config: AdapterConfig, is_stack: bool) -> Factors:
    if len(pair) < 2:
        raise ModelError(f"it has lora_{next(iter(pair))} for {name}, but not the other factor.")
    a, b, rank = pair["A"], pair["B"], config.rank_of(name)
    if a.dtype not in FLOATS or b.dtype not in FLOATS:
        raise ModelError(f"the factors of {name} are stored as {a.dtype} and {b.dtype}, and must be plain floats.")
    if a.ndim > 2 and b.ndim > 2:  # of a convolution, which no layer takes
        a, b = a.flatten(1), b.flatten(1)
    if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1] or not a.numel() * b.numel():
        raise ModelError(
            f"the factors of {name} have the shapes {list(a.shape)} and {list(b.shape)}. "
            "If they were sharded in training, gather them before saving."
        )
    if len(a) % rank if is_stack else len(a) != rank:
        raise ModelError(f"the factors of {name} have rank {len(a)}, but its config says {rank}.")
    b = b.to(torch.float32) * config.scale_of(name)
    if is_stack:  # A lists each expert's ranks, and B each rank's experts
        return Factors(a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1), config.version)
    return Factors(a, b)


def check_whole_tensors(tensors: dict[str, Tensor], config: AdapterConfig, model: TensorSource) -> None:
    """Refuses an adapter that brings any of the model's own tensors, unless it left them as they were."""
    for name, saved in tensors.items():
        own = next((key for key in (name, *_TIED.get(name, ())) if model.is_plain(key)), None)
        if own is not None and model.header(own).shape == list(saved.shape) and saved.dtype in FLOATS:
            rows = zip(
                *(x.flatten().split(_COMPARED_AT_ONCE) for x in (saved, model.read(own, *saved.shape))), strict=True
            )
            # It may have been saved in another dtype than the model's.
            tolerance = 0 if saved.dtype == model.header(own).dtype else torch.finfo(torch.bfloat16).eps
            if all(torch.allclose(x.float(), y.float(), tolerance, tolerance * 1e-4) for x, y in rows):
                continue
        cause = "trained in full, or resized"
        if any(f".{module}." in f".{name}" for module in config.modules_to_save):
            cause = "modules_to_save"
        elif name.endswith(".bias"):
            cause = f"bias: {config.bias}"
        raise ModelError(
            f"it brings its own {name} ({cause}), and only low-rank changes are supported. Merge it into the model "
            "instead."
        )
