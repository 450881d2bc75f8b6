"""Which of an engine's tensors an update replaces."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.layers.base import Site
from tokenloom.layers.ngram_embedding import NgramEmbedding
from tokenloom.layers.paged_attention import PagedAttention
from tokenloom.layers.pieces import Piece
from tokenloom.loading import hub
from tokenloom.loading.checkpoint import map_weight_files
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.loader import other_models
from tokenloom.loading.weight_map import NEVER_NEEDED, NamedModules, tied_heads
from tokenloom.loading.weight_update import MappedLayer, Weights, WeightUpdate, mapped_layers
from tokenloom.models.draft_model import DraftModel
from tokenloom.models.mtp import MultiTokenPredictor
from tokenloom.quant.source import TensorSource, unwrapped
from tokenloom.runner.model_runner import ModelRunner


class EngineWeights:
    """The decoder's, and those of its tower and its MTP layer. It does no work until the first update."""

    def __init__(
        self,
        options: EngineOptions,
        description: ModelDescription,
        site: Site,
        runner: ModelRunner,
        draft_model: DraftModel | None,
    ) -> None:
        self._options, self._description, self._site = options, description, site
        self._runner, self._draft_model = runner, draft_model

    def new_update(self) -> WeightUpdate:
        return WeightUpdate(self._models, self._site.device)

    @torch.inference_mode()
    def refresh(self) -> None:
        """After tensors were written."""
        for weights in self._models:
            weights.refresh()

    def as_saved(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Under the names that the weight map knows, where transformers has others in memory."""
        named: dict[str, Tensor] = {}
        for given, tensor in tensors:
            name = unwrapped(given)
            if hasattr(self._runner.model, "backbone") and name.startswith("model."):  # Nemotron-H
                name = name.replace("model.", "backbone.", 1)
            parts = {name: tensor}
            if (rows := self._ngram_shard_rows.get(name)) and tensor.ndim:
                stem = name.removesuffix("weight")
                parts = {f"{stem}shard_{at}.weight": part for at, part in enumerate(tensor.split(rows))}
            if not named.keys().isdisjoint(parts):
                raise ModelError(f"{given} came twice in one update.")
            named |= parts
        return named

    def read_folder(self, path: str) -> dict[str, Tensor]:
        """A checkpoint's tensors, mapped from its files."""
        tensors = self.as_saved((name, tensor()) for name, tensor in map_weight_files(hub.weight_files(path)).items())
        if self._description.own_loader is None:
            return tensors
        from tokenloom.models.generic.weights import as_in_memory

        return as_in_memory(self._runner.model, tensors, path)

    def is_needless(self, name: str) -> bool:
        """Whether a checkpoint may have this tensor, though no layer here reads it."""
        is_of_another_model = name.startswith(other_models(self._description))
        return is_of_another_model or bool(NEVER_NEEDED.search(name)) or name in self._unused_at_start

    @cached_property
    def _unused_at_start(self) -> set[str]:
        try:
            tensors = {} if self._options.load_format == "dummy" else self._tensors_at_start()
            (update := self.new_update()).announce(tensors)
        except ModelError:  # trainers delete old checkpoints
            return set()
        return {name for name in tensors if not update.uses(name)}

    def _tensors_at_start(self) -> dict[str, Tensor]:
        return self.read_folder(str(hub.locate(self._options.model, self._options.revision)))

    @cached_property
    def _ngram_shard_rows(self) -> dict[str, int]:
        tables = [item for item in self._runner.model.named_modules() if isinstance(item[1], NgramEmbedding)]
        return {f"{name}.ngram_embedding.weight": table.shard_rows for name, table in tables}

    @cached_property
    def _models(self) -> list[Weights]:
        runner, scheme = self._runner, self._site.quantization
        if runner.pooler is not None and runner.pooler.has_weights:
            raise ConfigError(f"{self._options.model} has layers behind its pooling, which cannot be updated.")
        if self._description.own_loader is not None:
            from tokenloom.models.generic.weights import generic_weights

            return [generic_weights(runner.model)]
        modules = list(runner.model.named_modules())
        tied = tied_heads(modules)
        embeddings = {tied[module]: f"{name}.weight" for name, module in modules if module in tied}
        refresh = partial(_refresh_cache_scales, modules)
        models = [Weights(mapped_layers(modules, tied), scheme, tied=embeddings, refresh=refresh)]
        if isinstance(self._draft_model, MultiTokenPredictor):
            own = self._draft_model.own_modules
            refresh = partial(_refresh_cache_scales, own)
            models.append(Weights(mapped_layers(own, {}), scheme, is_optional=True, refresh=refresh))
        if runner.pictures is not None and (encoder := runner.pictures.encoder) is not None:

            def pieces(source: TensorSource) -> Iterator[Piece]:
                for own in encoder.tower.weight_map(source, scheme).pieces.values():
                    yield from own

            buffers = tuple(name.rpartition(".")[2] for name, _ in encoder.tower.named_buffers())
            models.append(
                Weights(
                    [MappedLayer(pieces)],
                    scheme,
                    is_optional=True,
                    is_buffer=lambda name: name.endswith(buffers),
                    refresh=encoder.clear,
                )
            )
        return models


def _refresh_cache_scales(modules: NamedModules) -> None:
    for _, module in modules:
        if isinstance(module, PagedAttention) and module.cache_scales is not None:
            module.cache_scales.refresh()
