"""What each rank of test_fused_reduction.py runs. Triton's interpreter runs the kernel, and files that all ranks map
stand in for peer memory, so its atomics and waits are real."""

import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.moe.ranks import HIDDEN, build, check, plain_logits
from tokenloom.core.errors import ConfigError
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.op import Kernel
from tokenloom.kernels.ops.reduce_norm import ALL_REDUCE_ADD_NORM, ReduceNormCase
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.parallel.compiler import compile_plan
from tokenloom.parallel.executor import Executor
from tokenloom.parallel.launch import enter_rank
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.reader import equations_of
from tokenloom.parallel.world import World
from tokenloom.runner import fused_reduction

CPU, OP = torch.device("cpu"), ALL_REDUCE_ADD_NORM
world = World(enter_rank())
rank, size = world.rank_info.rank, world.rank_info.world_size
group = world.groups([range(size)])
triton_kernel = OP.kernels[0].function
fused_reduction._CHECKED_TOKENS = (1, 3, 2)  # the interpreter takes a token at a time


class MappedFiles:
    made = 0

    def __init__(self, length, device):
        MappedFiles.made += 1
        self._length = length
        self._map(rank)

    def _map(self, owner):
        path = Path(sys.argv[1], f"{MappedFiles.made}-{owner}")
        return torch.from_file(str(path), shared=True, size=self._length, dtype=torch.uint8)

    def share(self, group):
        return [self._map(owner) for owner in range(size)]


class Unconnected(MappedFiles):
    def share(self, group):
        return [torch.zeros(self._length, dtype=torch.uint8) for _ in range(size)]


def failing_on_the_last_rank(length, device):
    memory = MappedFiles(length, device)
    if rank == size - 1:
        raise RuntimeError("no peer access")
    return memory


def trial(kernel=triton_kernel, named=False, **settings):
    kernels = Registry(detect_platform(CPU), {OP.name: "triton"} if named else None)
    kernels.kernels(OP)[0] = Kernel("triton", kernel, needs_triton=False)
    group.fused, case = None, ReduceNormCase(ranks=size, width=HIDDEN, dtype=torch.float32)
    return replace(fused_reduction.Trial(group, world, case, kernels, CPU, False, MappedFiles), **settings).run()


def check_refusals():
    def off_on_the_last_rank(factor):
        return lambda *given: triton_kernel(*given) * (factor if rank == size - 1 else 1)

    for settings, problem in [
        ({"allocate": failing_on_the_last_rank}, "RuntimeError: no peer access"),
        ({"allocate": Unconnected, "patience": 3}, "a peer's term did not arrive in time"),
        ({"kernel": off_on_the_last_rank(1.001)}, "its result is wrong"),
        ({"kernel": off_on_the_last_rank(1 + 2**-22)}, "its bits differ between ranks"),
    ]:
        assert (trial(**settings).problem, group.fused) == (problem, None)
    with pytest.raises(ConfigError, match="cannot run here: RuntimeError: no peer access"):
        trial(named=True, allocate=failing_on_the_last_rank)


def check_only_the_faster_is_taken():
    assert fused_reduction.seconds_of(lambda: time.sleep(0.001 * (rank == 1)), CPU, False, world) >= 0.001
    for times, max_tokens in [([1, 2, 1, 2, 1, 2, 2, 2], 4), ([2, 1], 0)]:
        fused_reduction.seconds_of = lambda *_, times=times: times.pop(0)
        assert trial().max_tokens == max_tokens
        assert (group.fused.max_tokens if group.fused else 0) == max_tokens


def check_a_model():
    """The ranks are late by turns, and the steps' sizes change, so rows are at different halves of the inboxes."""
    assert trial(named=True).problem == ""
    launches = []
    group.fused = group.fused._replace(max_tokens=3, kernel=lambda *given: launches.append(1) or triton_kernel(*given))
    layout = Layout(size, 1)
    model = build(layout, rank, {}, 0.0)
    executor = Executor(compile_plan(equations_of(model), layout), model, world, HIDDEN, torch.float32)
    for step, tokens in enumerate([3, 1, 2, 4, 3]):
        time.sleep(0.05 * (step % size == rank))
        batch = Batch(torch.arange(tokens) * 5 + step, (), (), [tokens])
        hidden, _ = executor.body(batch)
        assert len(set(world.control.exchange(hidden.numpy().tobytes()))) == 1
        check(executor.head(hidden, batch), plain_logits(batch.token_ids, {}, 0.0), f"step {step}")
    assert len(launches) == 4


with torch.no_grad():
    check_refusals()
    check_only_the_faster_is_taken()
    check_a_model()
