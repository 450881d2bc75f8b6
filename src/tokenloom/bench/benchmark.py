"""One benchmark from start to end: the ceilings, the engine, its workloads or its sweep, and the peer."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import torch

from tokenloom.bench.ceilings import Ceilings, measure_ceilings
from tokenloom.bench.experts_hit import ExpertsHit
from tokenloom.bench.profile import KernelShare, profile_steps
from tokenloom.bench.sweep import DecodingUsers, DoesNotFitError, Grid, Point, Skipped, Sweep, beyond_context
from tokenloom.bench.targets import InProcess, Server, Transformers
from tokenloom.bench.workloads import Measurement, Target, Workload, limit_of, measure
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import engine_options
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.layers.base import StepSize
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model
from tokenloom.parallel.launch import RankInfo
from tokenloom.runner.devices import choose_device
from tokenloom.session.session import Session, command_session

logger = logging.getLogger(__name__)

_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "float16", torch.float32: "float32"}


@dataclass
class Results:
    ceilings: Ceilings | None = None
    measurements: list[Measurement] = field(default_factory=list)
    profile: list[KernelShare] = field(default_factory=list)


class Benchmark:
    """Measures one model with one set of engine flags, against the limit of its device."""

    def __init__(self, model: str, settings: dict[str, Any], repeats: int) -> None:
        self._repeats = repeats
        self._options = engine_options(model, **settings)
        self._description = describe_model(ConfigFiles(self._options, config_only=True))
        self.device = choose_device(self._options.device, RankInfo())
        ranks = ("tensor_parallel_size", "data_parallel_size", "dense_tp_size", "expert_parallel_size")
        one_rank = engine_options(model, **{name: value for name, value in settings.items() if name not in ranks})
        self._meta_model = MetaModel(self._description, one_rank, self.device.type)
        self._cards = self._options.world_size if self.device.type == "cuda" and ":" not in self._options.device else 1
        self.results = Results()

    @property
    def weight_format(self) -> str:
        """What a report calls the format of the weights."""
        scheme = self._description.raw.get("quantization_config") or {}
        if scheme.get("weight_block_size"):
            return "block fp8"
        return self._options.quantization or scheme.get("quant_method") or _DTYPE_NAMES[self._meta_model.site.dtype]

    def run_in_process(self, workloads: Sequence[Workload], trace: Path | None) -> None:
        with self._session() as session:
            longest, context = max(workload.context for workload in workloads), session.engine.info.max_model_len
            if longest > context:
                raise ConfigError(f"The workload needs a context of {longest} tokens, and the engine has {context}.")
            self.run(InProcess(session), workloads, ExpertsHit.of(session))
            if trace is not None:
                self.results.profile = profile_steps(session, workloads[-1], trace)

    def run_sweep(self, grid: Grid, sampling: SamplingParams) -> Sweep:
        """Measures every point of the grid that fits, and names the others. `sampling` is for the decode steps."""
        sweep = Sweep()
        with self._session() as session:
            self._sweep_prefill(session, grid.input_lens, sweep)
            for context in grid.contexts:
                logger.info("Decoding at a context of %d.", context)
                with closing(DecodingUsers(session, context, sampling)) as decoding:
                    for index, users in enumerate(grid.users):
                        try:
                            decoding.grow_to(users)
                            sweep.points.append(self._decode_point(decoding, users, context, ExpertsHit.of(session)))
                        except DoesNotFitError as error:
                            sweep.skipped += [Skipped("decode", n, context, str(error)) for n in grid.users[index:]]
                            break
        return sweep

    def _sweep_prefill(self, session: Session, lengths: Sequence[int], sweep: Sweep) -> None:
        for length in lengths:
            if length >= session.engine.info.max_model_len:
                sweep.skipped.append(Skipped("prefill", 1, length, beyond_context(session)))
                continue
            run = self._measure(InProcess(session), Workload(1, [length], 1), ExpertsHit.of(session))
            assert run.share_of_limit is not None
            speed = run.prompt_tokens_per_second
            sweep.points.append(Point("prefill", 1, length, run.seconds, speed, run.share_of_limit, length))

    def _decode_point(self, decoding: DecodingUsers, users: int, context: int, hit: ExpertsHit | None) -> Point:
        assert self.results.ceilings is not None
        cost = hit.count_from_now(self._meta_model.cost) if hit else self._meta_model.cost
        step = decoding.time_step(self._repeats)
        floor = step.tokens * self.results.ceilings.floor(cost(StepSize(users, 1, step.mean_context))) / self._cards
        speed = users * step.tokens / step.seconds
        return Point("decode", users, context, step.seconds, speed, floor / step.seconds, step.mean_context)

    def run_on_server(self, workloads: Sequence[Workload], url: str, api_key: str | None) -> None:
        server = Server(url, self._options.model, api_key)
        if urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1"):  # another host's limit is unknown here
            self._measure_ceilings()
        self.run(server, workloads)

    def run_on_transformers(self, workloads: Sequence[Workload]) -> None:
        self.run(Transformers(self._options, self._description, self.device), workloads)

    def run(self, target: Target, workloads: Sequence[Workload], hit: ExpertsHit | None = None) -> None:
        self.results.measurements += [self._measure(target, workload, hit) for workload in workloads]

    def _measure(self, target: Target, workload: Workload, hit: ExpertsHit | None) -> Measurement:
        """The median repetition, after a short warm-up."""
        vocab_size, ceilings = self._description.config.vocab_size, self.results.ceilings
        warm_up = replace(workload, turns=[min(workload.turns[0], 128)], output_tokens=min(workload.output_tokens, 2))
        measure(target, warm_up, vocab_size)
        cost = hit.count_from_now(self._meta_model.cost) if hit else self._meta_model.cost
        runs = sorted((measure(target, workload, vocab_size) for _ in range(self._repeats)), key=lambda m: m.seconds)
        limit = limit_of(workload, cost, ceilings, self._cards) if ceilings else None
        return replace(runs[len(runs) // 2], limit=limit)

    @contextmanager
    def _session(self) -> Iterator[Session]:
        self._measure_ceilings()  # while the device's memory is still free
        with command_session(msgspec.structs.replace(self._options, count_expert_hits=True)) as session:
            yield session

    def _measure_ceilings(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.results.ceilings = measure_ceilings(self.device, self._meta_model.site.dtype)
        gc.collect()
        torch.cuda.empty_cache()
