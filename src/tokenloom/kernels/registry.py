"""Picks each op's kernel at load, by device, dtype, shape and priority, and can say why."""

import importlib.metadata
import importlib.util
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from tokenloom.core.errors import ConfigError
from tokenloom.kernels.catalog import OPS
from tokenloom.kernels.invariant import catalog as invariant_catalog
from tokenloom.kernels.invariant.arithmetic import invariant
from tokenloom.kernels.op import TOKEN_BUCKETS, Case, CaseT, Function, Kernel, Op, Platform
from tokenloom.kernels.tiles.table import tuned_tiles

logger = logging.getLogger(__name__)

REFERENCE = "torch"
PLUGIN_GROUP = "tokenloom.kernels"  # an entry point is named for its op, and points at a Kernel


def bucket_index(tokens: int) -> int:
    return min((tokens - 1).bit_length(), len(TOKEN_BUCKETS) - 1)


def detect_platform(device: torch.device) -> Platform:
    has_triton = importlib.util.find_spec("triton") is not None
    interprets = has_triton and os.environ.get("TRITON_INTERPRET") == "1"
    platform = Platform(device.type, has_triton=has_triton, interprets_triton=interprets)
    if device.type != "cuda":
        return platform
    card: Any = torch.cuda.get_device_properties(device)
    return replace(
        platform,
        capability=(card.major, card.minor),
        card=card.name,
        multiprocessors=card.multi_processor_count,
        shared_memory=card.shared_memory_per_block_optin,
    )


@dataclass(frozen=True)
class Choice:
    """The kernel that runs a case, and why the others do not."""

    kernel: Kernel[Any]
    passed_over: dict[str, str]  # every other kernel's name, and why not
    named: bool = False  # by the user

    @property
    def is_reference(self) -> bool:
        return self.kernel.name == REFERENCE


class Chosen:
    """An op's kernels for one shape: `chosen[tokens]` is the function to call."""

    def __init__(self, choices: list[Choice], is_offered: bool = True) -> None:
        self.choices = choices
        self.is_offered = is_offered  # false for an op that the layer must do without, whatever it costs
        self.used: set[int] = set()  # the buckets at which a layer expects to call it, and so worth tuning
        self._functions = [choice.kernel.function for choice in choices]

    def __getitem__(self, tokens: int) -> Function:
        return self._functions[bucket_index(tokens)]

    def use(self, tokens: int) -> Function:
        """The function for this size, for a layer that bound the op as `optional` and has decided on it."""
        self.used.add(bucket_index(tokens))
        return self[tokens]

    def is_wanted(self, tokens: int) -> bool:
        """For an op that a layer can do without: has it a fast kernel at this size, or one that the user named?"""
        choice = self.choices[bucket_index(tokens)]
        return choice.named or not choice.is_reference

    def stands_in_for(self, unfused: "Chosen", tokens: int) -> bool:
        """For an op that fuses more than another: may it run instead? Not if that would pass over the user's kernel."""
        own, other = (chosen.choices[bucket_index(tokens)] for chosen in (self, unfused))
        return own.named or (own.kernel.name == other.kernel.name and not own.is_reference)


class Registry:
    """One engine's kernel choices. `overrides` puts an op's named kernel first, for the shapes that it takes.

    If `batch_invariant`, a token's result has the same bits in any call: see `invariant/catalog.py`.
    """

    def __init__(
        self, platform: Platform, overrides: Mapping[str, str] | None = None, batch_invariant: bool = False
    ) -> None:
        self.platform = platform
        self.batch_invariant = batch_invariant
        self._overrides = dict(overrides or {})
        self._plugins = importlib.metadata.entry_points(group=PLUGIN_GROUP)
        self._tuned = tuned_tiles(platform.card)
        self._kernels: dict[str, list[Kernel[Any]]] = {}
        self.bound: dict[tuple[Op[Any], Case], Chosen] = {}
        for op_name, kernel_name in self._overrides.items():
            if op_name not in OPS:
                raise ConfigError(f"There is no op {op_name!r}. The ops are {', '.join(OPS)}.")
            names = [kernel.name for kernel in self.kernels(OPS[op_name])]
            if kernel_name not in names:
                raise ConfigError(f"The op {op_name} has no kernel {kernel_name!r}. It has {', '.join(names)}.")
        if batch_invariant:
            invariant_catalog.check_overrides(self._overrides, REFERENCE)

    def kernels(self, op: Op[CaseT]) -> list[Kernel[CaseT]]:
        """All of an op's kernels, the most preferred first."""
        if op.name not in self._kernels:
            reference: Kernel[CaseT] = Kernel(
                REFERENCE, op.reference, priority=0, needs_triton=False, capturable=op.reference_is_capturable
            )
            plugins = [_load_plugin(entry_point) for entry_point in self._plugins.select(name=op.name)]
            found = [*op.kernels, *plugins, reference]
            if self.batch_invariant:
                found = invariant_catalog.kernels_of(op, plugins, reference, self._overrides)
            named = self._overrides.get(op.name)
            self._kernels[op.name] = sorted(found, key=lambda kernel: (kernel.name != named, -kernel.priority))
        return self._kernels[op.name]

    def refusal(self, kernel: Kernel[CaseT], case: CaseT) -> str | None:
        """Why the kernel cannot run this case here, or None if it can."""
        platform = self.platform
        if kernel.needs_triton:
            if platform.device_type != "cuda" and not platform.interprets_triton:
                return "needs a CUDA device"
            if not platform.has_triton:
                return "needs Triton"
            if platform.device_type == "cuda" and platform.capability < (8, 0):
                return "needs compute capability 8.0"
            if platform.interprets_triton and case.dtype == torch.bfloat16:
                return "Triton's interpreter gets bfloat16 wrong"
        return kernel.refuses(platform, case)

    def fit(self, op: Op[CaseT], kernel: Kernel[CaseT], case: CaseT) -> Kernel[CaseT]:
        """The kernel with its tile for this case, if it takes one: the table's, or else the rule's."""
        if (tiling := kernel.tiling) is None:
            return kernel
        tile, table = tiling.rule(self.platform, case), self._tuned.get(op.table_name(kernel), {})
        if (fields := table.get(key := tiling.key(case))) not in (None, tile._asdict()):
            # Only a candidate is known to fit; another version's table may have others.
            if known := [other for other in tiling.candidates(self.platform, case) if other._asdict() == fields]:
                return replace(kernel, tile=known[0])
            logger.warning("The tuned tile of %s for %s is out of date: run `tokenloom kernels tune`.", op.name, key)
            del table[key]
        return replace(kernel, tile=tile)

    def choose(self, op: Op[CaseT], case: CaseT) -> Choice:
        named = self._overrides.get(op.name)
        chosen = None
        passed_over = {}
        for kernel in self.kernels(op):
            reason = self.refusal(kernel, case)
            if reason is None and kernel.needs_triton and self.platform.interprets_triton and kernel.name != named:
                reason = "interpreted kernels run only when named"
            if reason is None and chosen is not None:
                reason = f"{chosen.name} was named" if chosen.name == named else f"{chosen.name} has priority"
            if reason is None:
                chosen = kernel
            else:
                passed_over[kernel.name] = reason
        if chosen is None:  # only in that mode does the reference ever refuse
            reasons = "; ".join(map(": ".join, passed_over.items()))
            raise ConfigError(f"--batch-invariant has no kernel for the op {op.name} ({reasons}).")
        return Choice(self.fit(op, chosen, case), passed_over, chosen.name == named)

    def bind(self, op: Op[CaseT], case: CaseT, optional: bool = False) -> Chosen:
        """Choose for every token count; the case's own is ignored."""
        if (op, case) not in self.bound:
            choices = [self.choose(op, replace(case, tokens=tokens)) for tokens in TOKEN_BUCKETS]
            self.bound[op, case] = Chosen(choices, self._offers(op))
        if not optional:
            self.bound[op, case].used.update(range(len(TOKEN_BUCKETS)))
        return self.bound[op, case]

    def is_named(self, op: Op[Any]) -> bool:
        """Whether the user named a kernel for it."""
        return op.name in self._overrides

    def plain(self, function: Function) -> Function:
        """For a layer's own sums and activations in plain PyTorch, which no op stands for."""
        return invariant(function) if self.batch_invariant else function

    def _offers(self, op: Op[Any]) -> bool:
        return not (self.batch_invariant and op.name in invariant_catalog.WITHHELD)

    def turning_points(self) -> set[int]:
        """The token buckets at which some op's kernel or tile differs from the bucket before, or may."""
        return {
            tokens
            for chosen in self.bound.values()
            for tokens, before, choice in zip(TOKEN_BUCKETS[1:], chosen.choices, chosen.choices[1:], strict=False)
            if choice.kernel != before.kernel or choice.kernel.tiles_by_tokens
        }

    def uncapturable(self, most_tokens: int) -> list[str]:
        """The ops whose chosen kernels keep a step of that size out of CUDA graphs."""
        return sorted(
            {
                op.name
                for (op, _), chosen in self.bound.items()
                if not all(choice.kernel.capturable for choice in chosen.choices[: bucket_index(most_tokens) + 1])
            }
        )

    def check_overrides_apply(self) -> None:
        for op_name, named in self._overrides.items():
            choices = [c for (op, _), chosen in self.bound.items() if op.name == op_name for c in chosen.choices]
            if choices and all(choice.kernel.name != named for choice in choices):
                raise ConfigError(f"The {op_name} kernel {named} cannot run here: {choices[0].passed_over[named]}.")


def _load_plugin(entry_point: importlib.metadata.EntryPoint) -> Kernel[Any]:
    try:
        kernel = entry_point.load()
    except Exception as error:
        raise ConfigError(f"The kernel plug-in {entry_point.value} failed to load: {error!r}.") from error
    if not isinstance(kernel, Kernel):
        raise ConfigError(f"The kernel plug-in {entry_point.value} is not a tokenloom.kernels.Kernel.")
    return kernel
