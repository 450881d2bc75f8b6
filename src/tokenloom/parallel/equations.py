"""A model's equations: what it computes, whatever the layout. The compiler and the checker both start from these.

A block states them in an `equations` method, with `Residual` and `Parallel`. A container without one is read in
attribute order, as shorthand for pre-norm branches. reader.py turns either into one tree of named stages.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from torch import nn

from tokenloom.core.errors import ModelError
from tokenloom.parallel.placement import ModuleKind, ModuleSpec

# A module stands for x = module(x), and a list for its items, one after the other.
Equation: TypeAlias = "nn.Module | Residual | Parallel | Sequence[Equation]"


@dataclass(frozen=True)
class Residual:
    """A residual connection: x = x + scale * post_norm(body(pre_norm(x))). Either norm may be None."""

    pre_norm: nn.Module | None = None
    body: Equation = ()
    post_norm: nn.Module | None = None
    scale: float = 1.0


class Parallel:
    """Branches that read the same input, and are summed: x = first(x) + second(x) + ..."""

    def __init__(self, *branches: Equation) -> None:
        self.branches = branches


class Stage(NamedTuple):
    """A module that the plan calls, by its name in the model."""

    name: str
    spec: ModuleSpec

    @property
    def is_norm(self) -> bool:
        return self.spec.kind is ModuleKind.NORM


@dataclass(frozen=True)
class Branch:
    """A `Residual` of stages: x = x + scale * chain(x)."""

    chain: "Chain"
    scale: float = 1.0


@dataclass(frozen=True)
class Sum:
    """A `Parallel` of stages."""

    chains: tuple["Chain", ...]


Term = Stage | Branch | Sum
Chain = tuple[Term, ...]  # each term takes the result of the one before


def stages_of(chain: Chain) -> Iterator[Stage]:
    """Every stage, in the order in which it runs."""
    for term in chain:
        if isinstance(term, Stage):
            yield term
        else:
            for inner in term.chains if isinstance(term, Sum) else [term.chain]:
                yield from stages_of(inner)


def with_specs(chain: Chain, spec_of: Callable[[Stage], ModuleSpec]) -> Chain:
    """The same equations, with another spec for each stage."""

    def replaced(term: Term) -> Term:
        if isinstance(term, Stage):
            return Stage(term.name, spec_of(term))
        if isinstance(term, Branch):
            return Branch(with_specs(term.chain, spec_of), term.scale)
        return Sum(tuple(with_specs(inner, spec_of) for inner in term.chains))

    return tuple(map(replaced, chain))


def captured_terms(chain: Chain, captures: Collection[str]) -> set[int]:
    """The indexes of the terms whose result is kept for a drafter: the last of each named module, and each that has a
    stage with `captures_aux`."""
    stages = [(index, stage) for index, term in enumerate(chain) for stage in stages_of((term,))]
    captured = {index for index, stage in stages if stage.spec.captures_aux}
    for name in captures:
        inside = [index for index, stage in stages if f"{stage.name}.".startswith(f"{name}.")]
        if not inside:
            raise ModelError(f"The hidden state after {name} cannot be captured: the model has no such module.")
        captured.add(inside[-1])
    return captured


def from_attribute_order(items: Sequence[Stage | Chain], ends_model: bool = True) -> Chain:
    """Spells out the shorthand: a norm opens a branch, which runs up to the next norm or stated block (a `Chain`).

    A model's last norm is its final one, and opens no branch.
    """
    terms: list[Term] = []
    branch: list[Stage] = []

    def close_branch() -> None:
        if len(branch) == 1:
            raise ModelError(
                f"{branch[0].name} is a norm with no module after it. In attribute order each norm opens a branch; "
                "state any other norm in its block's `equations`."
            )
        if branch:
            terms.append(Branch(tuple(branch)))
            branch.clear()

    for item in items:
        if not isinstance(item, Stage):
            close_branch()
            terms += item
        elif item.is_norm:
            close_branch()
            branch.append(item)
        else:
            (branch or terms).append(item)
    if not ends_model:
        close_branch()
    return (*terms, *branch)
