"""One benchmark from start to end: ceilings, a warm-up, repetitions, the peer."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import torch

from tokenloom.bench.ceilings import Ceilings, measure_ceilings
from tokenloom.bench.experts_hit import ExpertsHit
from tokenloom.bench.profile import KernelShare, profile_steps
from tokenloom.bench.targets import InProcess, Server, Transformers
from tokenloom.bench.workloads import Measurement, Target, Workload, limit_of, measure
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import engine_options
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model
from tokenloom.parallel.launch import RankInfo
from tokenloom.runner.devices import choose_device
from tokenloom.session.session import command_session


@dataclass
class Results:
    ceilings: Ceilings | None = None
    measurements: list[Measurement] = field(default_factory=list)
    profile: list[KernelShare] = field(default_factory=list)


class Benchmark:
    def __init__(self, model: str, settings: dict[str, Any], repeats: int) -> None:
        self._repeats = repeats
        self._options = engine_options(model, **settings)
        self._description = describe_model(ConfigFiles(self._options, config_only=True))
        self.device = choose_device(self._options.device, RankInfo())
        ranks = ("tensor_parallel_size", "data_parallel_size", "dense_tp_size", "expert_parallel_size")
        one_rank = engine_options(model, **{name: value for name, value in settings.items() if name not in ranks})
        self._meta_model = MetaModel(self._description, one_rank, self.device.type)
        self.results = Results()

    def run_in_process(self, workloads: Sequence[Workload], trace: Path | None) -> None:
        self._measure_ceilings()
        with command_session(msgspec.structs.replace(self._options, count_expert_hits=True)) as session:
            longest, context = max(workload.context for workload in workloads), session.engine.info.max_model_len
            if longest > context:
                raise ConfigError(f"The workload needs a context of {longest} tokens, and the engine has {context}.")
            self.run(InProcess(session), workloads, ExpertsHit.of(session))
            if trace is not None:
                self.results.profile = profile_steps(session, workloads[-1], trace)

    def run_on_server(self, workloads: Sequence[Workload], url: str, api_key: str | None) -> None:
        server = Server(url, self._options.model, api_key)
        if urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1"):  # another host's limit is unknown here
            self._measure_ceilings()
        self.run(server, workloads)

    def run_on_transformers(self, workloads: Sequence[Workload]) -> None:
        self.run(Transformers(self._options, self._description, self.device), workloads)

    def run(self, target: Target, workloads: Sequence[Workload], hit: ExpertsHit | None = None) -> None:
        """Keeps each workload's median repetition."""
        vocab_size, ceilings = self._description.config.vocab_size, self.results.ceilings
        cards = self._options.world_size if self.device.type == "cuda" and ":" not in self._options.device else 1
        for workload in workloads:
            measure(target, replace(workload, turns=[min(workload.turns[0], 128)], output_tokens=2), vocab_size)
            cost = hit.count_from_now(self._meta_model.cost) if hit else self._meta_model.cost
            runs = sorted(
                (measure(target, workload, vocab_size) for _ in range(self._repeats)), key=lambda m: m.seconds
            )
            limit = limit_of(workload, cost, ceilings, cards) if ceilings else None
            self.results.measurements.append(replace(runs[len(runs) // 2], limit=limit))

    def _measure_ceilings(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.results.ceilings = measure_ceilings(self.device, self._meta_model.site.dtype)
        gc.collect()
        torch.cuda.empty_cache()
