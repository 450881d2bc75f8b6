"""What `--batch-invariant` refuses: the parts of an engine whose bits the registry's kernels do not decide."""

from torch import nn

from tokenloom.core.errors import ConfigError
from tokenloom.core.options import EngineOptions
from tokenloom.layers.hyper_connections import Mix
from tokenloom.layers.indexer import Indexer
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.pooling import Pooling

_REFUSED_LAYERS = {
    Indexer: "sparse attention, whose choice among equal scores depends on the batch",
    Mix: "hyper-connections",
}
_ONLY_ARRANGING = (nn.Module.forward, nn.Sequential.forward, nn.Identity.forward)
_POOLING_MODES = ("lasttoken", "cls", "max")  # a mean's rounding depends on where the prompt's chunks end


def check_invariance(options: EngineOptions, description: ModelDescription, model: nn.Module) -> None:
    """Refuses by name whatever could give a request other bits in another batch. `model` needs no weights."""
    if options.batch_invariant and (problem := _problem(options, description, model)):
        raise ConfigError(f"--batch-invariant cannot keep its promise with {problem}.")


def _problem(options: EngineOptions, description: ModelDescription, model: nn.Module) -> str | None:
    if options.moe_dispatcher == "dynamic":
        return "--moe-dispatcher dynamic, which sums in another order than padded steps do"
    if description.own_loader is not None:
        return f"{options.model}, which runs on transformers' own modules"
    kinds = dict.fromkeys(type(module) for module in model.modules())
    for refused, name in _REFUSED_LAYERS.items():
        if any(issubclass(kind, refused) for kind in kinds):
            return name
    for kind in kinds:
        if kind.forward not in _ONLY_ARRANGING and not kind.forward.__module__.startswith("tokenloom."):
            return f"a plug-in's module {kind.__name__}, whose arithmetic it does not choose"
    return None if description.pooling is None else _pooling_problem(description.pooling)


def _pooling_problem(pooling: Pooling) -> str | None:
    if summed := [mode for mode in pooling.modes if mode not in _POOLING_MODES]:
        return f"{summed[0]} pooling; it takes {', '.join(_POOLING_MODES)}"
    if pooling.dense or (pooling.scores and not pooling.score_token_ids):
        return "a dense layer or a classifier's head after the pooling"
    return None
