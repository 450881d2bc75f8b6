"""Sleep: an engine gives its device's memory to a trainer, and takes it back."""

import gc
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from tokenloom.core.control import SleepTag
from tokenloom.core.errors import NotEnoughMemoryError
from tokenloom.engine.together import together
from tokenloom.parallel.collectives import Communicator
from tokenloom.runner.model_runner import ModelRunner
from tokenloom.runner.sleep import SleepingTensors


class Sleeper:
    """`capture_graphs` captures them anew, as at start-up."""

    def __init__(
        self,
        runner: ModelRunner,
        draft_model: nn.Module | None,
        capture_graphs: Callable[[], None],
        ranks: Communicator,
    ) -> None:
        self.asleep: set[SleepTag] = set()
        self._runner, self._draft_model, self._capture_graphs, self._ranks = runner, draft_model, capture_graphs, ranks
        self._pools = runner.kv_store.num_pages, runner.kv_store.num_states
        self._weights: SleepingTensors | None = None
        self._scratch: SleepingTensors | None = None

    def sleep(self, dropped_weights: Callable[[], list[Tensor]]) -> None:
        """No request may hold a page."""
        runner = self._runner
        if not self.asleep:
            if runner.pictures is not None and runner.pictures.encoder is not None:
                runner.pictures.encoder.leave_tower_alone()
            self._wait_for_device()
            runner.drop_graphs()
        if "kv_cache" not in self.asleep:
            runner.kv_store.allocate(0, 0)
            self._scratch = SleepingTensors((), runner.sampler.scratch)
        if "weights" not in self.asleep:
            dropped = [*dropped_weights(), *runner.adapters.device_tensors]
            self._weights = SleepingTensors(self._model_tensors(), dropped)
        self.asleep = {"weights", "kv_cache"}
        self._release()

    def wake_up(self, tags: Collection[SleepTag]) -> None:
        waking = self.asleep.intersection(tags)
        try:
            with together(self._ranks):
                self._allocate(waking)
        except NotEnoughMemoryError as error:
            self._free(waking)
            raise NotEnoughMemoryError(
                f"The engine sleeps on, since its memory is taken. Free some, as by torch.cuda.empty_cache(). {error}"
            ) from None
        if waking and waking == self.asleep:
            try:
                self._capture_graphs()
            except torch.OutOfMemoryError:
                if self._ranks.size > 1:  # the others may wait in a collective
                    raise
                self._runner.drop_graphs()
                self._free(waking)
                raise NotEnoughMemoryError("The engine sleeps on: there is no memory for its graphs.") from None
        self._wait_for_device()
        if "weights" in waking:
            self._weights = None
        self.asleep -= waking

    def _allocate(self, tags: Collection[SleepTag]) -> None:
        if "weights" in tags and self._weights is not None:
            self._weights.restore()
            self._runner.adapters.restore()
        if "kv_cache" in tags and self._scratch is not None:
            self._scratch.restore()
            self._runner.kv_store.allocate(*self._pools)

    def _free(self, tags: Collection[SleepTag]) -> None:
        if "weights" in tags and self._weights is not None:
            self._weights.free()
        if "kv_cache" in tags and self._scratch is not None:
            self._scratch.free()
            self._runner.kv_store.allocate(0, 0)
        self._release()

    def _model_tensors(self) -> Iterator[Tensor]:
        runner = self._runner
        encoder = None if runner.pictures is None else runner.pictures.encoder
        for model in (runner.model, self._draft_model, None if encoder is None else encoder.tower):
            tensors = () if model is None else (*model.parameters(), *model.buffers())
            yield from (tensor for tensor in tensors if tensor.device.type == runner.device.type)

    def _wait_for_device(self) -> None:
        if self._runner.device.type == "cuda":
            torch.cuda.synchronize(self._runner.device)

    def _release(self) -> None:
        if self._runner.device.type == "cuda":
            gc.collect()  # graphs hold their pool until they are collected
            torch.cuda.empty_cache()
