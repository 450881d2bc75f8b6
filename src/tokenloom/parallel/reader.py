"""Reads the equations from a model's modules, and refuses by name whatever a plan would ignore."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.parallel.equations import Branch, Chain, Parallel, Residual, Stage, Sum, from_attribute_order
from tokenloom.parallel.placement import ModuleSpec


def equations_of(model: nn.Module) -> Chain:
    """The model's equations, from token ids to logits."""
    return _Reader(model).read()


class _Reader:
    """Walks the containers of one model, down to the modules that have a spec."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = {module: name for name, module in model.named_modules()}
        self._stages: dict[nn.Module, Stage] = {}
        self._containers: list[nn.Module] = []

    def read(self) -> Chain:
        chain = from_attribute_order(self._items(self._model))
        held = {id(value) for stage in self._stages for part in stage.modules() for _, value in _attributes(part)}
        # A module that runs may also reach a container's parameters through the container.
        held |= {id(value) for owner in self._containers if id(owner) in held for value in owner.parameters(False)}
        held |= {id(module) for module in (*self._stages, *self._containers)}
        for container in self._containers:
            self._refuse_unused(container, held)
        return chain

    def _items(self, module: nn.Module) -> list[Stage | Chain]:
        """The module as its container's attribute order sees it."""
        if module._forward_hooks or module._forward_pre_hooks:
            raise ModelError(f"{self._label(module)} has a forward hook, which would never be called.")
        if _has_spec(module):
            return [self._stage(module)]
        children = [child for child in module._modules.values() if child is not None]  # children() hides repeats
        if not children and not isinstance(module, nn.ModuleList):
            raise ModelError(f"{self._label(module)} has no ModuleSpec, so it would never run.")
        forward = getattr(module.forward, "__func__", None)
        if forward not in (nn.Module.forward, nn.Sequential.forward) or type(module).__call__ is not nn.Module.__call__:
            raise ModelError(
                f"{self._label(module)} has a forward of its own, which would never be called. State a block with an "
                "`equations` method, or give the module a ModuleSpec so that it runs as a whole."
            )
        self._containers.append(module)
        if not hasattr(module, "equations"):
            return [item for child in children for item in self._items(child)]
        if not callable(module.equations):
            raise ModelError(f"`equations` of {self._label(module)} must be a method.")
        return [self._chain(module.equations(), module, nested=False)]

    def _stage(self, module: Any) -> Stage:
        if module in self._stages:
            raise ModelError(f"{self._label(module)} stands twice in the model. A module can run only once in a step.")
        if hasattr(module, "equations"):
            raise ModelError(f"{self._label(module)} has a ModuleSpec, so its `equations` would be ignored.")
        spec = module.spec.for_module(module)
        if spec.writes_cache_alone and not hasattr(module, "write_cache"):
            raise ModelError(f"{self._label(module)} states writes_cache_alone, but has no `write_cache`.")
        self._stages[module] = Stage(self._names[module], spec)
        return self._stages[module]

    def _chain(self, equation: object, block: nn.Module, nested: bool) -> Chain:
        """`nested` equations are inside a `Residual` or a `Parallel`."""
        chain: Chain
        match equation:
            case list() | tuple():
                return tuple(term for part in equation for term in self._chain(part, block, nested))
            case Parallel():
                chains = tuple(self._chain(branch, block, nested=True) for branch in equation.branches)
                if not chains or not all(chains):
                    raise ModelError(f"{self._label(block)} states a Parallel with an empty branch, or with none.")
                return (Sum(chains),)
            case Residual(pre_norm, body, post_norm, scale):
                before, inner, after = (
                    self._chain(() if part is None else part, block, nested=True)
                    for part in (pre_norm, body, post_norm)
                )
                if not inner:
                    raise ModelError(f"{self._label(block)} states a Residual with no body.")
                if not isinstance(scale, int | float) or not math.isfinite(scale):
                    raise ModelError(f"{self._label(block)} states a Residual whose scale is not a finite number.")
                chain = (Branch((*before, *inner, *after), float(scale)),)
            case nn.Module() if equation not in self._names:
                raise ModelError(
                    f"{self._label(block)} states a {type(equation).__name__} that is not one of its attributes, "
                    "so it has no name to be loaded under."
                )
            case nn.Module() if _has_spec(equation):
                return tuple(item for item in self._items(equation) if isinstance(item, Stage))
            case nn.Module():
                chain = from_attribute_order(self._items(equation), ends_model=False)
            case _:
                raise ModelError(
                    f"{self._label(block)} states {equation!r}, which is not a module, list, Residual or Parallel."
                )
        if nested and any(isinstance(term, Branch) for term in chain):
            raise ModelError(f"{self._label(block)} states a residual branch inside a Residual or a Parallel.")
        return chain

    def _refuse_unused(self, container: nn.Module, held: set[int]) -> None:
        """`held` has the ids of all that runs, and of all that those modules refer to."""
        for key, value in _attributes(container):
            name = f"{self._names[container]}.{key}".lstrip(".")
            if isinstance(value, Residual | Parallel) and not hasattr(container, "equations"):
                raise ModelError(f"{name} would be ignored: return it from a method named `equations`.")
            if isinstance(value, nn.Module) and id(value) not in held:
                raise ModelError(f"{name} ({type(value).__name__}) is in no equation, so it would never run.")
            if isinstance(value, nn.Parameter) and id(value) not in held:
                raise ModelError(f"The parameter {name} belongs to no module that runs, so it would be ignored.")

    def _label(self, module: nn.Module) -> str:
        return f"{self._names[module] or 'The model'} ({type(module).__name__})"


def _has_spec(module: nn.Module) -> bool:
    return isinstance(getattr(module, "spec", None), ModuleSpec)


def _attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    """What a module holds, by attribute: directly, or in a list, tuple or dict."""
    own: dict[str, Tensor | nn.Module | None] = {**module._parameters, **module._modules}
    yield from own.items()
    for key, value in vars(module).items():
        if key not in ("_parameters", "_modules"):
            values = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            )
            yield from ((key, item) for item in values)
