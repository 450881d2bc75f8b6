"""A rank's LoRA adapters: all that are loaded lie in host memory, and those that run in slots on the device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from tokenloom.core.errors import ConfigError, ModelError, one_line
from tokenloom.core.options import EngineOptions
from tokenloom.kernels.batch import Batch
from tokenloom.layers.base import Site
from tokenloom.layers.lora import AdapterSlots
from tokenloom.loading.adapter import check_whole_tensors, is_tower, read_adapter
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.loader import open_weights
from tokenloom.runner.adapter_targets import AdapterTargets
from tokenloom.runner.slots import Slots
from tokenloom.scheduler.step_plan import Admission

_NO_TOWER = "a vision tower takes no adapters. For text alone, start with --language-model-only"


class Adapters:
    """The scheduler gives out the slots. Without --enable-lora it holds nothing, and launches nothing."""

    def __init__(
        self,
        description: ModelDescription,
        options: EngineOptions,
        site: Site,
        model: nn.Module,
        slots: Slots,
        max_tokens: int,
    ) -> None:
        self._options, self._site, self._upload = options, site, slots.transfers.upload
        self._targets: AdapterTargets | None = None
        self._loaded: dict[str, list[list[Tensor]]] = {}  # by key: the slices of each target
        self._key_in_slot: dict[int, str] = {}
        if not options.enable_lora:
            return
        if description.own_loader is not None:
            raise ConfigError(
                f"--enable-lora does not work for {options.model}, which runs on transformers' own modules. "
                "Merge the adapter into the model instead."
            )
        max_rows = max(max_tokens, slots.token_ids.numel())
        self._slots = AdapterSlots(options.max_loras, options.max_lora_rank, slots.count + 1, max_rows, site.device)
        is_reranker = description.pooling is not None and bool(description.pooling.score_token_ids)
        only = options.lora_target_modules
        self._targets = AdapterTargets(model, site, self._slots, only, adapts_head=not is_reranker)

    def load(self, key: str, path: str) -> None:
        """Reads the file of weights at `path` into host memory. An error's message is a clause about the adapter."""
        try:
            slices = self._read_slices(Path(path))
            if self._site.device.type == "cuda":
                slices = [[tensor.pin_memory() for tensor in tensors] for tensors in slices]
        except (OSError, MemoryError, RuntimeError) as error:  # host memory ran out, or the file changed meanwhile
            raise ModelError(f"reading it failed ({one_line(error)[:200]}).") from None
        self._loaded[key] = slices

    def unload(self, key: str) -> None:
        self._loaded.pop(key, None)

    def admit(self, admitted: Sequence[Admission]) -> None:
        """The copies queue behind the step before, which may still read the slot."""
        if self._targets is None:
            return
        for admission in admitted:
            slot, key = admission.adapter_slot, admission.request.adapter
            if slot and self._key_in_slot.get(slot) != key:
                self._fill(slot, key)
        if any(self._slots.of_requests_on_host[own.slot] != own.adapter_slot for own in admitted):
            of_requests = self._slots.of_requests_on_host.copy()
            for admission in admitted:
                of_requests[admission.slot] = admission.adapter_slot
            self._set_requests(of_requests)

    def applied_to(self, batch: Batch) -> AbstractContextManager[None]:
        """For a pass over all of a batch's rows."""
        phases = () if self._targets is None else (batch.decode, batch.prefill)
        return self.applied_to_rows(*(groups[0].slots for groups in phases if groups))

    @contextmanager
    def applied_to_rows(self, *slots: Tensor) -> Iterator[None]:
        """For a pass whose rows belong to these request slots, in order. Any other, such as a drafter's, runs plain."""
        if self._targets is None or not slots:
            yield
            return
        of_rows = self._slots.of_rows[: sum(map(len, slots))]
        torch.index_select(self._slots.of_requests, 0, slots[0] if len(slots) == 1 else torch.cat(slots), out=of_rows)
        yield
        of_rows.zero_()

    @contextmanager
    def applied_to_request(self, slot: int) -> Iterator[None]:
        """For passes whose rows all belong to one request."""
        if self._targets is None:
            yield
            return
        self._slots.of_rows.fill_(self._slots.of_requests_on_host[slot])
        yield
        self._slots.of_rows.zero_()

    @property
    def device_tensors(self) -> list[Tensor]:
        """The slots' weights. They are neither parameters nor buffers of the model."""
        layers = () if self._targets is None else self._targets.layers
        return [tensor for layer in layers for tensor in layer.device_tensors]

    @torch.inference_mode()
    def restore(self) -> None:
        """Writes all of `device_tensors` again, after their memory was given up."""
        for tensor in self.device_tensors:
            tensor.zero_()
        held, self._key_in_slot = self._key_in_slot, {}
        for slot, key in held.items():
            if key in self._loaded:
                self._fill(slot, key)

    def _read_slices(self, file: Path) -> list[list[Tensor]]:
        targets = self._targets
        assert targets is not None
        saved = read_adapter(file, targets.trunk, warn=self._site.rank == 0)
        factors, others = saved.factors, saved.others
        if self._options.language_model_only:
            factors = {name: own for name, own in factors.items() if not is_tower(name)}
            others = {name: tensor for name, tensor in others.items() if not is_tower(name)}
        slices = [layer.cut(factors) for layer in targets.layers]
        if (name := next(iter(factors), None)) is not None:
            raise ModelError(f"it changes {name}, and {_NO_TOWER if is_tower(name) else targets.why_not(name)}.")
        if others:
            on_host = replace(self._site, device=torch.device("cpu"))
            check_whole_tensors(others, saved.config, open_weights(self._options, on_host))
        if not all(tensor.isfinite().all() for tensors in slices for tensor in tensors):
            # Such a value would spread to the other adapters' rows, which meet it with a factor of zero.
            raise ModelError(f"it holds NaN, or values that are too large for {self._site.dtype}.")
        return slices

    def _fill(self, slot: int, key: str) -> None:
        assert self._targets is not None
        self._key_in_slot.pop(slot, None)  # in case this is interrupted
        for layer, slices in zip(self._targets.layers, self._loaded[key], strict=True):
            layer.fill(slot, slices)
        self._key_in_slot[slot] = key

    def _set_requests(self, of_requests: list[int]) -> None:
        self._slots.of_requests.copy_(self._upload(of_requests))
        self._slots.of_requests_on_host = of_requests
