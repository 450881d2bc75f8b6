"""The start-up test of the kernel that reduces, adds and norms. It is taken only where it is right, and the faster."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar
from zlib import crc32

import torch
from torch import Tensor

from tokenloom.core.errors import ConfigError, one_line
from tokenloom.kernels.op import TOKEN_BUCKETS, Function, Random
from tokenloom.kernels.ops.norm import ADD_RMS_NORM, NormCase
from tokenloom.kernels.ops.reduce_norm import ALL_REDUCE_ADD_NORM, MAX_TOKENS, PeerBuffers, ReduceNormCase
from tokenloom.kernels.registry import Registry
from tokenloom.parallel.collectives import Communicator, FusedReduction
from tokenloom.parallel.peer_memory import PeerMemory
from tokenloom.parallel.world import World
from tokenloom.runner.cuda_graphs import CudaGraphs

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_PATIENCE = 2**22  # polls: a few seconds
_CHECKED_TOKENS = (1, 3, MAX_TOKENS, 1, 3)  # each half of an inbox is used again
_TIMED_TOKENS = [tokens for tokens in TOKEN_BUCKETS if tokens <= MAX_TOKENS]
_CALLS, _REPEATS = 20, 5
_MARGIN = 0.95
_EPS = 1e-5


class _Unusable(Exception):
    """All ranks raise it together."""


@dataclass
class Verdict:
    max_tokens: int = 0  # up to which the kernel is taken
    problem: str = ""  # why it is not
    seconds: dict[int, tuple[float, float]] = field(default_factory=dict)  # by tokens: the kernel's, and without it


def seconds_of(call: Callable[[], object], device: torch.device, in_graph: bool, world: World) -> float:
    """Of a collective, on the slowest rank. All ranks call it."""

    def calls() -> None:
        for _ in range(_CALLS):
            call()

    def timed() -> float:
        world.control.all_reduce(torch.zeros(1))
        began = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - began

    run = CudaGraphs().capture(calls) if in_graph else calls
    best = min(timed() for _ in range(_REPEATS))
    return world.control.all_reduce(torch.tensor([best], dtype=torch.float64), "max").item() / _CALLS


@dataclass
class Trial:
    """All ranks run it together, each in its own group of one size, and all come to the same verdict."""

    group: Communicator
    world: World
    case: ReduceNormCase
    kernels: Registry
    device: torch.device
    in_graphs: bool  # as the engine's steps will run
    allocate: Callable[[int, torch.device], PeerMemory] = PeerMemory
    patience: int = _PATIENCE

    def run(self) -> Verdict:
        """Where the kernel is taken, the group has it from then on. One that the user named need not be the faster."""
        chosen = self.kernels.bind(ALL_REDUCE_ADD_NORM, self.case, optional=True)
        choice, verdict = chosen.choices[0], Verdict()
        try:
            self._agree("; ".join(choice.passed_over.values()) if choice.is_reference else "")
            self._agree("the ranks are on several hosts" if self.world.rank_info.local_size % self.group.size else "")
            kernel = choice.kernel.function
            memory = self._together(lambda: self.allocate(self.case.peer_bytes, self.device))
            memories = self._together(lambda: memory.share(self.group))
            peers = PeerBuffers.over(memories, self.group.rank, self.case)
            self._check(kernel, peers._replace(patience=self.patience))
            if choice.named:
                verdict.max_tokens = MAX_TOKENS
            else:
                self._race(kernel, peers._replace(patience=self.patience), verdict)
            self.group.fused = FusedReduction(
                kernel, peers, verdict.max_tokens, self.case.width, self.case.dtype, memory
            )
        except _Unusable as problem:
            verdict.problem = str(problem)
            if choice.named and not choice.is_reference:
                name = f"{ALL_REDUCE_ADD_NORM.name} kernel {choice.kernel.name}"
                raise ConfigError(f"The {name} cannot run here: {problem}.") from None
        if self.world.rank_info.rank == 0:
            outcome = f"for up to {verdict.max_tokens} tokens" if verdict.max_tokens else f"no, {verdict.problem}"
            logger.info("Reduce, add and norm in one kernel, over %d ranks: %s.", self.group.size, outcome)
        return verdict

    def _check(self, kernel: Function, peers: PeerBuffers) -> None:
        alone = PeerBuffers.without_peers(self.group.rank, self.case, self.device)
        # It is compiled and loaded first, which no peer would wait for.
        self._together(lambda: kernel(*self._inputs(1, 0), self.group.all_reduce, alone).cpu())
        for seed, tokens in enumerate(_CHECKED_TOKENS):
            x, weight, eps, residual = self._inputs(tokens, seed)
            summed = residual.to(torch.float32, copy=True)
            terms = x.to(torch.float32, copy=True)
            normed = ALL_REDUCE_ADD_NORM.reference(terms, weight, eps, summed, self.group.all_reduce, peers)
            expected = torch.cat([normed, summed]).cpu()
            self._agree("")  # the ranks launch it together
            got = torch.cat([kernel(x, weight, eps, residual, self.group.all_reduce, peers), residual]).cpu()
            self._agree("a peer's term did not arrive in time" if got.isnan().any() else "")
            tolerance = max(2e-5, 2 * torch.finfo(got.dtype).eps)
            self._agree("" if torch.allclose(got.float(), expected, tolerance, tolerance) else "its result is wrong")
            hashes = self.world.control.gather_values(crc32(got.view(torch.uint8).numpy().tobytes()))
            rank = self.world.rank_info.rank
            self._agree("" if hashes[rank] == hashes[rank - self.group.rank] else "its bits differ between ranks")

    def _race(self, kernel: Function, peers: PeerBuffers, verdict: Verdict) -> None:
        norm = self.kernels.bind(ADD_RMS_NORM, NormCase(width=self.case.width, dtype=self.case.dtype))

        def unfused(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> Tensor:
            return norm[len(x)](self.group.all_reduce(x), weight, eps, residual)

        for tokens in _TIMED_TOKENS:
            x, _, _, residual = inputs = self._inputs(tokens, 0)
            x.zero_()  # or sums in place would overflow
            calls = partial(kernel, *inputs, self.group.all_reduce, peers), partial(unfused, *inputs)
            fused, plain = (seconds_of(call, self.device, self.in_graphs, self.world) for call in calls)
            self._agree("a peer's term did not arrive in time" if residual.isnan().any() else "")
            verdict.seconds[tokens] = fused, plain
            if fused > _MARGIN * plain:
                break
            verdict.max_tokens = tokens
        if not verdict.max_tokens:
            raise _Unusable("it is not the faster")

    def _inputs(self, tokens: int, seed: int) -> tuple[Tensor, Tensor, float, Tensor]:
        """Only x differs between the ranks."""
        case, random = self.case, Random(torch.device("cpu"), seed)
        x = random.normal(case.ranks, tokens, case.width, dtype=case.dtype)[self.group.rank]
        weight = random.normal(case.width, dtype=case.dtype, mean=1.0, std=0.3)
        residual = random.normal(tokens, case.width, dtype=case.dtype)
        return x.to(self.device), weight.to(self.device), _EPS, residual.to(self.device)

    def _together(self, attempt: Callable[[], Result]) -> Result:
        try:
            result, problem = attempt(), ""
        except Exception as error:  # drivers and torch refuse in many ways, and NCCL remains
            problem = f"{type(error).__name__}: {one_line(error)[:200]}"
        self._agree(problem)
        return result

    def _agree(self, own_problem: str) -> None:
        if problem := next(filter(None, self.world.control.gather_values(own_problem)), None):
            raise _Unusable(problem)
