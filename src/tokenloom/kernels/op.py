"""What an op is: a reference that defines it, inputs to try it on, its cost, and the kernels that offer to run it."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Function = Callable[..., Any]
Inputs = dict[str, Any]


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
    """What a kernel may ask of the machine."""

    device_type: str = "cpu"
    capability: tuple[int, int] = (0, 0)
    has_triton: bool = False
    interprets_triton: bool = False  # TRITON_INTERPRET=1: right but slow, so used only when named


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

    @cached_property
    def function(self) -> Function:
        return pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target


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
