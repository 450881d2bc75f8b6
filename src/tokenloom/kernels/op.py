"""What an op is: a reference that defines it, inputs to try it on, its cost, and the kernels that offer to run it."""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Function = Callable[..., Any]
Inputs = dict[str, Any]
Tile = Any  # a NamedTuple of integers, with the fields that its kernel defines

# A kernel is chosen for each power of two of tokens; the last bucket takes all that is larger.
TOKEN_BUCKETS = [2**power for power in range(15)]


@dataclass(frozen=True, kw_only=True)
class Case:
    """The shape and dtype of one call. Each op has its own subclass."""

    tokens: int = 1
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        shown = [f for f in fields(self) if f.name in ("tokens", "dtype") or getattr(self, f.name) != f.default]
        return " ".join(f"{f.name}={getattr(self, f.name)}" for f in shown).replace("torch.", "")


CaseT = TypeVar("CaseT", bound=Case)


@dataclass(frozen=True)
class Cost:
    """The least work: arithmetic, bytes of weights and cache, and bytes of activations."""

    flops: float = 0.0
    stored_bytes: float = 0.0
    activation_bytes: float = 0.0
    narrow_flops: float = 0.0  # the part of `flops` that 8-bit matrix units can do

    @property
    def moved_bytes(self) -> float:
        return self.stored_bytes + self.activation_bytes

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


@dataclass(frozen=True)
class Platform:
    """The device, as far as the choice of a kernel and of its tile depends on it."""

    device_type: str = "cpu"
    capability: tuple[int, int] = (0, 0)
    has_triton: bool = False
    interprets_triton: bool = False  # TRITON_INTERPRET=1: right but slow, so used only when named
    card: str = ""  # the GPU's name
    multiprocessors: int = 4
    shared_memory: int = 99 * 1024  # bytes that one program may take; by default, the least of any supported card


def every_bucket(case: CaseT) -> list[CaseT]:
    return [replace(case, tokens=tokens) for tokens in TOKEN_BUCKETS]


@dataclass(frozen=True, kw_only=True)
class Tiling(Generic[CaseT]):
    """How a kernel gets its `tile` argument: from the card's table if that has the case, and else from `rule`.

    All of these run on the host alone, and give only tiles that fit the platform's shared memory.
    """

    name: str = ""  # in a table, if several ops share the kernel and its entries; by default "op/kernel"
    rule: Callable[[Platform, CaseT], Tile]
    candidates: Callable[[Platform, CaseT], Iterable[Tile]]  # what the tuner tries, beside the rule's tile
    key: Callable[[CaseT], str] = str  # the case's name in a table; cases with one name share a tile
    workloads: Callable[[CaseT], Iterable[CaseT]] = every_bucket  # the cases to tune, for a shape that a model binds


@dataclass(frozen=True)
class Kernel(Generic[CaseT]):
    """One way to run an op. It takes the reference's arguments."""

    name: str
    target: str | Function  # "module:function" is imported only once chosen
    priority: int = 10
    refuses: Callable[[Platform, CaseT], str | None] = lambda platform, case: None  # the reason, or None
    needs_triton: bool = True
    capturable: bool = True  # it never waits for the device, so it may sit in a CUDA graph
    tiles_by_tokens: bool = False  # it may compile anew for every power of two of tokens, however large
    tiling: Tiling[CaseT] | None = None  # with one, the target also takes the keyword `tile`
    tile: Tile | None = None  # set by `Registry.fit`

    @cached_property
    def function(self) -> Function:
        function = pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target
        return function if self.tile is None else partial(function, tile=self.tile)


class Random:
    """Seeded tensors for an op's inputs."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype, mean: float = 0.0, std: float = 1.0) -> Tensor:
        values = torch.empty(shape, device=self.device).normal_(mean, std, generator=self._generator)
        return values.to(dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(low, high, shape, dtype=dtype, device=self.device, generator=self._generator)

    def permutation(self, length: int) -> Tensor:
        return torch.randperm(length, dtype=torch.int32, device=self.device, generator=self._generator)


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(Generic[CaseT]):
    """An operation: the reference that defines it, and the kernels that may run it instead."""

    name: str
    reference: Function  # plain PyTorch: the CPU back end, and the oracle for the kernels
    inputs: Callable[[CaseT, Random], Inputs]
    cost: Callable[[CaseT], Cost]
    kernels: Sequence[Kernel[CaseT]]
    checks: Sequence[CaseT]  # small and awkward; tried in every dtype
    benchmarks: Sequence[CaseT]  # as real models run it
    mutates: Sequence[str] = ()  # arguments that are results too
    reference_is_capturable: bool = True
    peer: Callable[[CaseT, Random], Callable[[], Any]] | None = None  # PyTorch's best, if that is not the reference

    def table_name(self, kernel: Kernel[CaseT]) -> str:
        """What a table of tuned tiles lists the kernel's entries under."""
        return (kernel.tiling and kernel.tiling.name) or f"{self.name}/{kernel.name}"
