"""One rank's engine with warm-up and graphs on a CPU. As a program: `python -m tests.runner.replayed_rank FOLDER`."""

import os
import sys
from pathlib import Path

import msgspec

from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineRequest, EngineStats, RequestEvent
from tokenloom.engine.build import build_engine
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.parallel.launch import enter_rank
from tokenloom.workers.lockstep import Lockstep
from tokenloom.workers.peers import Peers


class Job(msgspec.Struct):
    options: EngineOptions
    requests: list[EngineRequest]


class Outcome(msgspec.Struct):
    events: list[RequestEvent]
    stats: EngineStats
    full_replays: int
    piecewise_batches: list[tuple[int, bool]]  # each one's tokens, and whether some of them decode


class RunAgain:
    """Stands in for `CudaGraphs`. Like a graph, it runs at capture, and shows the real batch only to split points."""

    def __init__(self):
        self.full_replays, self.piecewise_batches = 0, []

    def capture(self, run):
        def replay():
            self.full_replays += 1
            return run()

        run()
        return replay

    def capture_piecewise(self, run):
        def replay(batch):
            self.piecewise_batches.append((len(batch.token_ids), bool(batch.decode)))
            return run(lambda call, tensors: call(batch, *tensors))

        run(lambda call, tensors: None)
        return replay


def run_job(job, rank_info, graphs):
    """Data-parallel groups take the requests in turn."""
    engine = build_engine(job.options, ConfigFiles(job.options), rank_info, graphs)
    group = rank_info.rank // job.options.tensor_parallel_size
    for request in job.requests[group :: job.options.data_parallel_size]:
        engine.add(request)
    events, lockstep, is_busy = [], Lockstep(Peers(engine.world), job.options.tensor_parallel_size), True
    while is_busy:
        plan = engine.plan()
        sizes, is_busy, _ = lockstep.agree(plan, engine.is_busy, [])
        events += engine.run(plan, sizes)
    replays = (graphs.full_replays, graphs.piecewise_batches) if graphs else (0, [])
    return Outcome(events, engine.scheduler.stats(), *replays)


if __name__ == "__main__":
    folder, own = Path(sys.argv[1]), enter_rank()
    outcome = run_job(msgspec.json.decode((folder / "job").read_bytes(), type=Job), own, RunAgain())
    (folder / f"outcome-{own.rank}").write_bytes(msgspec.json.encode(outcome))
    os._exit(0)
