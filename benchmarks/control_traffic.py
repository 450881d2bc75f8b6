"""What the ranks' agreement costs in a decode step, with no model: python benchmarks/control_traffic.py [-tp 4 -dp 1]

The header is timed by turns with the protocol of release 0.1.0: the groups' events and the commands in two Gloo
all-gathers, and under data parallelism the steps' sizes in a third.
"""

import argparse
import os
import statistics
import sys
import time

import msgspec
import torch

from tokenloom.core.protocol import EngineStats, RequestEvent
from tokenloom.parallel.launch import RankProcesses, enter_rank
from tokenloom.parallel.world import World, share_cores
from tokenloom.scheduler.step_plan import SampleRow, StepPlan
from tokenloom.workers.lockstep import Lockstep
from tokenloom.workers.peers import Peers

STEPS, ROUNDS = 300, 7


def time_rank(tp: int, dp: int, requests: int) -> None:
    world = World(rank_info := enter_rank())
    share_cores(rank_info)
    lockstep = Lockstep(Peers(world), tp)
    across_groups = world.groups([range(first, tp * dp, tp) for first in range(tp)])
    plan = StepPlan(decodes=[SampleRow(f"request-{slot}", slot) for slot in range(requests)])
    events = [RequestEvent(row.request_id, [1000]) for row in plan.decodes]

    def header() -> None:
        lockstep.agree(plan, True, [])
        lockstep.note_events(events)

    def all_gathers() -> None:
        message = b"" if rank_info.rank % tp else msgspec.msgpack.encode(([], events, EngineStats(), True))
        longest = int(world.control.all_gather(torch.tensor([len(message)])).max())
        world.control.all_gather(torch.frombuffer(bytearray(message.ljust(longest)), dtype=torch.uint8))
        if dp > 1:
            across_groups.all_gather(torch.tensor([[requests, 0, requests, 1]])).tolist()

    seconds: dict[object, list[float]] = {header: [], all_gathers: []}
    for _ in range(ROUNDS):
        for protocol in (header, all_gathers):
            world.control.exchange(b"")
            began = time.perf_counter()
            for _ in range(STEPS):
                protocol()
            seconds[protocol].append((time.perf_counter() - began) / STEPS)
    if rank_info.rank == 0:
        now, before = (statistics.median(own) * 1e6 for own in seconds.values())
        print(f"-tp {tp} -dp {dp}, {requests} requests: header {now:.0f} µs, all-gathers {before:.0f} µs", end="")
        print(f", ratio {now / before:.3f}")
    world.leave()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-tp", type=int, default=4)
    parser.add_argument("-dp", type=int, default=1, help="groups that share experts")
    parser.add_argument("--requests", type=int, default=32)
    arguments = parser.parse_args()
    if "TOKENLOOM_RANK" in os.environ:
        return time_rank(arguments.tp, arguments.dp, arguments.requests)
    ranks = RankProcesses()
    try:
        ranks.start("control_traffic", sys.argv[1:], ranks.local_rank_infos(arguments.tp * arguments.dp))
        while ranks.pids() and not any(ranks.exit_codes().values()):
            time.sleep(0.2)
        sys.exit(any(ranks.exit_codes().values()))
    finally:
        ranks.stop()


if __name__ == "__main__":
    main()
