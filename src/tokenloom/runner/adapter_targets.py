"""Gives a model's layers room for LoRA adapters, and says why the others have none."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import nn

from tokenloom.core.errors import ConfigError
from tokenloom.kernels.ops.lora import MOST_PARTS
from tokenloom.layers.base import Site
from tokenloom.layers.embedding import Embedding, Head
from tokenloom.layers.latent_attention import LatentAttention
from tokenloom.layers.linear import Linear
from tokenloom.layers.lora import AdapterSlots, EmbeddingLora, LoraTarget
from tokenloom.loading.adapter_experts import ExpertsLora, adapt_router, expert_modules, router_parts
from tokenloom.moe.layer import MoE
from tokenloom.parallel.equations import stages_of
from tokenloom.parallel.placement import ModuleSpec, Replicate
from tokenloom.parallel.reader import equations_of

_OTHER_TOKENS = (
    "this layout runs it on other tokens than its attention group's. Leave out --dense-tp-size, and for experts "
    "--data-parallel-size and --moe-dispatcher dynamic"
)


class AdapterTargets:
    """The layers of one rank that take adapters. Make it before the model's plan is compiled."""

    def __init__(
        self, model: nn.Module, site: Site, slots: AdapterSlots, only: Iterable[str] | None, adapts_head: bool
    ) -> None:
        self.layers: list[LoraTarget] = []
        self.trunk = next(name for name, _ in model.named_children())  # all but the head
        self._site, self._slots, self._only = site, slots, None if only is None else set(only)
        self._known: set[str] = set()
        self._obstacles: dict[str, str] = {}  # by the name of a module, or of its block
        with_own_tokens = set(_modules_with_own_tokens(model, site))
        for name, module in model.named_modules():
            obstacle = None if module in with_own_tokens else _OTHER_TOKENS
            match module:
                case Head() if not adapts_head:
                    self._obstacles[name] = "a reranker's head takes no adapters"
                case Linear():
                    parts = set(module.part_names(name))
                    if self._is_wanted([name, *parts], obstacle) and len(parts) <= MOST_PARTS:
                        self.layers.append(module.take_adapters(name, slots))
                case LatentAttention() if self._is_wanted([f"{name}.kv_b_proj"], obstacle):
                    self.layers.append(module.take_adapters(site, f"{name}.kv_b_proj", slots))
                case Embedding() if hasattr(model.get_submodule(self.trunk), "embed_norm"):
                    self._obstacles[name] = "PEFT adds its term behind this family's embedding norm"
                case Embedding() if self._is_wanted([name], obstacle):
                    lora = EmbeddingLora(site, slots, name, module.vocabulary, module.weight.shape[1])
                    module.add_adapters = lora.add
                    self.layers.append(lora)
                case MoE():
                    self._adapt_moe(name, module, _OTHER_TOKENS if site.layout.dispatcher == "dynamic" else obstacle)
        if unknown := sorted((self._only or set()) - self._known):
            raise ConfigError(
                f"--lora-target-modules names {', '.join(unknown)}. This model has {', '.join(sorted(self._known))}."
            )

    def why_not(self, module: str) -> str:
        """Why no layer has taken that module of an adapter."""
        obstacles = (why for name, why in self._obstacles.items() if f"{module}.".startswith(f"{name}."))
        return next(obstacles, "this model has no such layer that takes adapters")

    def _adapt_moe(self, name: str, layer: MoE, obstacle: str | None) -> None:
        before = len(self.layers)
        if self._is_wanted([alias for part in router_parts(layer, name) for alias in part.names], obstacle):
            self.layers.append(adapt_router(self._site, self._slots, layer, name))
        if self._is_wanted(expert_modules(layer, name), obstacle):
            self.layers.append(ExpertsLora(self._site, self._slots, layer, name))
        if len(self.layers) > before:  # static dispatch, in which a row's index is its token's
            layer.spec = replace(layer.spec, exchanged_rows=None)

    def _is_wanted(self, names: list[str], obstacle: str | None) -> bool:
        endings = {name.rpartition(".")[2] for name in names}
        self._known |= endings
        if self._only is not None and not endings & self._only:
            obstacle = "--lora-target-modules leaves it out"
        if obstacle is not None:
            self._obstacles |= dict.fromkeys(names, obstacle)
        return obstacle is None


def _modules_with_own_tokens(model: nn.Module, site: Site) -> Iterator[nn.Module]:
    """Those that get the rows of this rank's attention group: only of these does it know the adapters."""
    layout, stages = site.layout, list(stages_of(equations_of(model)))

    def has_own(spec: ModuleSpec) -> bool:
        placement = spec.input_placement
        return isinstance(placement, Replicate) and layout.size(placement.group) == layout.tensor_parallel

    # A stage without a placement takes what the rank holds, which is known only if the tokens never move.
    placed = [spec for _, spec in stages if spec.input_placement is not None]
    if layout.world_size == 1 or all(has_own(spec) and spec.exchanged_rows is None for spec in placed):
        yield from model.modules()
        return
    for name, spec in stages:
        if has_own(spec):
            yield from model.get_submodule(name).modules()
