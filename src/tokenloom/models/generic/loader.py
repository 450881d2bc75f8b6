"""Chooses, builds and loads a model for the generic path. A checkpoint's own code never runs."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn

from tokenloom.core.errors import ConfigError, ModelError, TokenloomError, one_line
from tokenloom.core.options import EngineOptions
from tokenloom.layers.base import Site
from tokenloom.loading import hub
from tokenloom.loading.checkpoint import map_weight_files
from tokenloom.loading.config_fields import transformers_config
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.description import ModelDescription
from tokenloom.models.generic.calls import AttentionCall, UnsupportedError
from tokenloom.models.generic.kernels import use_our_kernels
from tokenloom.models.generic.model import as_stages
from tokenloom.models.generic.probe import probe
from tokenloom.parallel.placement import Group
from tokenloom.quant.source import unwrapped

logger = logging.getLogger(__name__)

_PAGED_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention", "global", "local"}


def describe_generic(files: ConfigFiles) -> ModelDescription:
    """All that a config alone rules out is refused here, before any weights are downloaded."""
    config = transformers_config(files.raw, files.model, files.overridden)
    with _refusing(files.saved_architecture):
        model_class = _model_class(files, config)
        sizes = _sizes(config)

    def on_meta(site: Site, _: object) -> nn.Module:
        """For memory and cost. Without weights it cannot be probed, so its attention is what the config suggests."""
        _check_options(files, site)
        with _refusing(files.saved_architecture), torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=site.dtype)
            heads, size = sizes.num_attention_heads, sizes.head_dim
            calls = [AttentionCall(heads, sizes.num_key_value_heads, size, size, 1.0)] * sizes.num_hidden_layers
            return as_stages(site, model, model, calls)

    def load(site: Site) -> nn.Module:
        with _refusing(files.saved_architecture):
            model = _load(model_class, config, site, files.options)
            findings = probe(model, sizes.vocab_size, site.max_model_len or site.max_positions)
        use_our_kernels(model, site)
        if site.rank == 0:
            logger.warning("%s runs through transformers' own modules, which is slower.", files.architecture)
        return as_stages(site, model, findings.head, findings.calls, not findings.waits_for_device)

    return replace(ModelDescription.of(files, sizes, on_meta), own_loader=load)


@contextmanager
def _refusing(architecture: str) -> Iterator[None]:
    """Hundreds of classes fail in their own ways when they cannot be run token by token."""
    try:
        yield
    except (TokenloomError, torch.OutOfMemoryError):
        raise
    except UnsupportedError as error:
        raise ModelError(f"The architecture {architecture} is not supported: {error}.") from None
    except Exception as error:
        raise ModelError(
            f"The architecture {architecture} is not supported: its transformers modules fail here with "
            f"{type(error).__name__}: {one_line(error)[:300]}"
        ) from error


def _model_class(files: ConfigFiles, config: Any) -> Any:
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_text_part = "text_config" in files.whole and files.architecture.endswith(("ConditionalGeneration", "CausalLM"))
    # transformers runs some architectures as another, such as InternLM3 as Llama.
    is_alias = model_class and model_class.config_class is not type(config) and files.architecture.endswith("CausalLM")
    if model_class is None or not (model_class.__name__ == files.architecture or is_text_part or is_alias):
        raise UnsupportedError(f"transformers {transformers.__version__} has no causal language model of that name")
    if set(getattr(config, "layer_types", None) or ()) - _PAGED_LAYER_TYPES:
        raise UnsupportedError("some of its layers keep a state or a cache of their own kind")
    if not hasattr(sys.modules[model_class.__module__], "ALL_ATTENTION_FUNCTIONS"):
        raise UnsupportedError("it does not use transformers' attention interface")
    return model_class


def _sizes(config: Any) -> SimpleNamespace:
    """What the engine reads of a config, with what older families leave unsaid."""
    layer = config.per_layer_config[0] if config.is_heterogeneous else config
    heads, rope = getattr(layer, "num_attention_heads", None), getattr(config, "rope_parameters", None)
    if heads is None or getattr(config, "max_position_embeddings", None) is None:
        raise UnsupportedError("its config is not that of one text decoder, with heads and a longest context")
    return SimpleNamespace(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        num_hidden_layers=config.num_hidden_layers,
        num_attention_heads=heads,
        num_key_value_heads=getattr(layer, "num_key_value_heads", None) or heads,
        head_dim=getattr(layer, "head_dim", None) or config.hidden_size // heads,
        max_position_embeddings=config.max_position_embeddings,
        rope_parameters=rope or {},
        dtype=config.dtype,
        per_layer_config=None,
    )


def _check_options(files: ConfigFiles, site: Site) -> None:
    layout, drafts = site.layout, files.options.speculative_config
    refused = {
        "tensor parallelism": layout.tensor_parallel > 1 or layout.size(Group.DENSE) > 1,
        "expert parallelism": layout.expert_parallel > 1,
        "quantisation": site.quantization is not None,
        "a draft model": drafts is not None and drafts.method != "ngram",
    }
    if asked := [name for name, is_asked in refused.items() if is_asked]:
        raise ConfigError(
            f"{files.architecture} runs through transformers' own modules, which cannot be combined with "
            f"{' or '.join(asked)}. They take 16-bit weights, on one rank or as replicas (--data-parallel-size)."
        )


def _load(model_class: Any, config: Any, site: Site, options: EngineOptions) -> Any:
    if options.load_format == "dummy":
        with torch.random.fork_rng([site.device] if site.device.type == "cuda" else []), site.device:
            torch.manual_seed(0)  # replicas run the same model
            return transformers.AutoModelForCausalLM.from_config(config, dtype=site.dtype).eval().requires_grad_(False)
    mapped = map_weight_files(hub.weight_files(options.model, options.revision))
    tensors = {unwrapped(name): tensor() for name, tensor in mapped.items()}
    if site.device.type == "cpu":  # or the model would stay mapped from the files, and change with them
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=site.dtype, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{options.model} lacks the tensor {missing[0]}, which its config calls for.")
    return model.to(site.device).eval().requires_grad_(False)
