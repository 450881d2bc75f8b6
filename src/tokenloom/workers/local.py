"""An engine in the caller's own process."""

import gc
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch

from tokenloom.core.control import Control
from tokenloom.core.errors import EngineDeadError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineRequest, EngineStats, RequestEvent, Vocabulary
from tokenloom.engine.build import build_engine
from tokenloom.engine.engine import Engine
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.parallel.launch import RankInfo


class LocalEngine:
    """An `EngineClient` with one rank, in the caller's process. Each poll runs one step."""

    def __init__(self, options: EngineOptions, files: ConfigFiles) -> None:
        with _without_autocast():
            self._engine: Engine | None = build_engine(options, files, RankInfo())
        self.info = self.engine.info
        self.stats: EngineStats = self.engine.stats()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise EngineDeadError("The engine is closed.")
        return self._engine

    def submit(self, request: EngineRequest) -> None:
        self.engine.add(request)

    def cancel(self, request_id: str) -> None:
        self.engine.cancel(request_id)

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self.engine.constraints.set_vocabulary(vocabulary)

    def control(self, command: Control) -> None:
        with self._on_device(), _without_autocast():
            self.engine.control(command)
        self.stats = self.engine.stats()

    def poll(self) -> list[RequestEvent]:
        engine = self.engine
        try:
            with self._on_device(), _without_autocast():
                events = engine.step()
        except BaseException:
            # Ctrl-C can land anywhere in a step, and leave pages that are in the prefix cache but were never written.
            engine.reset()
            raise
        self.stats = engine.stats()
        return events

    def _on_device(self) -> AbstractContextManager[object]:
        device = self.engine.runner.device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    def close(self) -> None:
        if self._engine is not None:
            on_gpu = self._engine.runner.device.type == "cuda"
            self._engine = None
            if on_gpu:
                gc.collect()
                torch.cuda.empty_cache()


def _without_autocast() -> ExitStack:
    """A trainer may call from within its own, which would change the dtypes of the engine's tensors."""
    stack = ExitStack()
    for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack
