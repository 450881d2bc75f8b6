"""The first stage of `tokenloom check`, as each rank runs it: collectives, with no weights."""

import time

import msgspec
import torch

from tokenloom.bench.link_times import FusedTimes, GroupTimes, Machine
from tokenloom.bench.report import hardware
from tokenloom.core.options import EngineOptions
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model
from tokenloom.parallel.collectives import Communicator
from tokenloom.parallel.launch import RankInfo, enter_phase
from tokenloom.parallel.self_test import check_collectives
from tokenloom.parallel.world import World, share_cores
from tokenloom.runner import agreement
from tokenloom.runner.devices import DeviceShare, claim_device
from tokenloom.runner.fused_reduction import seconds_of
from tokenloom.scheduler.step_plan import StepPlan
from tokenloom.workers.jobs import result_file
from tokenloom.workers.lockstep import Lockstep
from tokenloom.workers.messages import RankFolder
from tokenloom.workers.peers import Peers
from tokenloom.workers.worker import run_rank

_LARGE_BYTES = {True: 64 * 2**20, False: 2**19}  # over NCCL, and over Gloo
_HEADERS = 200


def measure(options: EngineOptions, files: ConfigFiles, rank_info: RankInfo, rank_folder: RankFolder) -> None:
    """Groups of every size are timed, not only the layout's, so that `tokenloom plan` can compare layouts."""
    share_cores(rank_info)
    description, share = describe_model(files), claim_device(options.device, rank_info)
    meta_model = MetaModel(description, options, share.device.type, rank_info.rank)
    site, size = meta_model.site, rank_info.world_size
    enter_phase(rank_info, "joining")
    world = World(rank_info, share.device if share.is_own_gpu else None)
    agreement.check_started_alike(options, meta_model, world, share)
    collectives = []
    for ranks in (ranks for ranks in range(2, size + 1) if size % ranks == 0):
        enter_phase(rank_info, f"collectives of {ranks} ranks")
        group = world.groups(site.layout.partition(ranks))
        check_collectives(group, share.device)
        enter_phase(rank_info, f"timing collectives of {ranks} ranks{' in CUDA graphs' if share.is_own_gpu else ''}")
        collectives.append(_time_group(group, world, share, description.config.hidden_size, site.dtype))
    enter_phase(rank_info, "the fused reduction")
    verdicts = agreement.try_fused_reductions(options, meta_model, world, share)
    machine = Machine(
        hardware=hardware(share.device) | {"ranks": size},
        has_graphs=share.is_own_gpu,
        rounds_coarsely=site.cache_dtype != torch.float32 or site.quantization is not None,
        header_seconds=_time_headers(world, options.tensor_parallel_size),
        collectives=collectives,
        fused_reductions=[FusedTimes(ranks=ranks, **vars(verdict)) for ranks, verdict in verdicts.items()],
    )
    result_file(rank_folder.folder, rank_info.rank).write_bytes(msgspec.msgpack.encode(machine))
    world.control.exchange(b"")  # no rank leaves while another still reads from it


def _time_group(group: Communicator, world: World, share: DeviceShare, width: int, dtype: torch.dtype) -> GroupTimes:
    def seconds(elements: int) -> float:
        x = torch.zeros(elements, dtype=dtype, device=share.device)
        return seconds_of(lambda: group.all_reduce(x), share.device, share.is_own_gpu, world)

    large_bytes = _LARGE_BYTES[share.is_own_gpu]
    latency, large = seconds(width), seconds(large_bytes // dtype.itemsize)
    sent = 2 * (group.size - 1) / group.size * large_bytes
    return GroupTimes(
        ranks=group.size, latency_seconds=latency, bytes_per_second=sent / max(large - latency, large / 2)
    )


def _time_headers(world: World, tensor_parallel: int) -> float:
    lockstep = Lockstep(Peers(world), tensor_parallel)
    lockstep.agree(StepPlan(), False, [])
    began = time.perf_counter()
    for _ in range(_HEADERS):
        lockstep.agree(StepPlan(), False, [])
    return (time.perf_counter() - began) / _HEADERS


if __name__ == "__main__":
    run_rank(measure)
