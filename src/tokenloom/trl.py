"""TRL's `GRPOTrainer`, with Tokenloom in vLLM's place. It needs `pip install trl`, and no vLLM."""

import os
import socket
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import trl
from torch import Tensor
from trl.generation import vllm_client, vllm_generation
from trl.trainer import grpo_trainer

from tokenloom.core.errors import ConfigError
from tokenloom.core.sampling_params import SamplingParams, StructuredOutputsParams
from tokenloom.llm import LLM
from tokenloom.parallel.broadcast import BroadcastGroup

__all__ = ["GRPOTrainer"]


class GRPOTrainer(trl.GRPOTrainer):
    """Set `use_vllm=True` in its config. In colocate mode, `engine_settings` are further keywords of `LLM`."""

    def __init__(self, *args: Any, engine_settings: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        # TRL has no argument for its generation backend.
        with mock.patch.object(grpo_trainer, "VLLMGeneration", partial(_Generation, engine_settings or {})):
            super().__init__(*args, **kwargs)
        if not self.use_vllm:
            raise ConfigError("Set use_vllm=True in GRPOConfig, or TRL generates without Tokenloom.")


class _Generation(vllm_generation.VLLMGeneration):
    def __init__(self, engine_settings: Mapping[str, Any], **settings: Any) -> None:
        self._engine_settings = engine_settings
        super().__init__(**settings | {"return_sampling_mask": False})

    def _init_vllm(self) -> None:
        if self.mode == "colocate":
            self.llm = self._start_engine()
        elif self.mode != "server":
            raise ConfigError(f'vllm_mode must be "colocate" or "server", not {self.mode!r}.')
        elif self._engine_settings:
            raise ConfigError("In server mode, give engine_settings to `tokenloom serve`, as flags.")
        elif self.accelerator.is_main_process:
            url = self.server_base_url or f"http://{self.server_host}:{self.server_port}"
            self.vllm_client = _Client(url, self.group_port, self.server_timeout)
        self.accelerator.wait_for_everyone()

    def _start_engine(self) -> LLM:
        if self.tensor_parallel_size != 1:
            raise ConfigError('In colocate mode each process has the whole model. Use vllm_mode="server" with -tp.')
        settings = {
            "device": self.accelerator.device,
            "seed": self.accelerator.process_index,
            "gpu_memory_utilization": self.gpu_memory_utilization,
            "max_model_len": self.max_model_length,
            "max_num_seqs": self.max_num_seqs,
            "model_impl": self.model_impl,
            "enable_sleep_mode": self.enable_sleep_mode,
            "logprobs_mode": "processed_logprobs",
            "generation_config": "vllm",
        }
        llm: Any = LLM(self.model.name_or_path, **settings | dict(self._engine_settings))
        llm.llm_engine = SimpleNamespace(model_config=llm.session.engine.info)  # TRL reads max_model_len there
        if self.enable_sleep_mode:
            llm.sleep(level=2)
        self._has_dropped_weights = self.enable_sleep_mode
        return llm

    def _iter_named_params(self) -> Iterable[tuple[str, Tensor]]:
        """Under their names in memory. TRL 1.21 would give the saved ones, which the generic path does not take."""
        return self._iter_model_params() if hasattr(self, "_iter_model_params") else super()._iter_named_params()

    def sync_weights(self) -> None:
        if self.mode == "server":
            super().sync_weights()
            return
        if self.enable_sleep_mode:
            torch.cuda.empty_cache()
            self.llm.wake_up(["weights"])
        self.llm.update_weights(self._iter_named_params())
        self._has_dropped_weights = False

    def generate(self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None) -> Any:
        if self.mode == "server":
            if any(images or ()):
                raise ConfigError('Training on pictures needs vllm_mode="colocate".')
            return super().generate(prompts, images, num_generations, profiler)
        if self.enable_sleep_mode:
            if self._has_dropped_weights:
                self.sync_weights()
            self.llm.wake_up()
        rows = [
            {"prompt_token_ids": token_ids, "multi_modal_data": {"image": own} if own else None}
            for token_ids, own in zip(prompts, images or [None] * len(prompts), strict=True)
        ]
        with profiler or nullcontext():
            results = self.llm.generate(rows, self._sampling_params(), use_tqdm=False)
        if not hasattr(super(), "sleep"):  # since 1.21, TRL itself says when a rollout's last turn has ended
            self.sleep()
        outputs = [output for result in results for output in result.outputs]
        if error := next(filter(None, (output.error for output in outputs)), None):
            raise RuntimeError(error)
        return prompts, [output.token_ids for output in outputs], *vllm_generation.extract_logprobs(results), None

    def sleep(self) -> None:
        if self.mode == "colocate" and self.enable_sleep_mode and not self._has_dropped_weights:
            self.llm.sleep(level=2)
            self._has_dropped_weights = True

    def _sampling_params(self) -> SamplingParams:
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logprobs")
        settings = {name: getattr(self, name) for name in names} | {"max_tokens": self.max_completion_length}
        settings |= self.generation_kwargs
        if self.structured_outputs_regex is not None:
            settings["structured_outputs"] = {"regex": self.structured_outputs_regex}
        if isinstance(settings.get("structured_outputs"), dict):
            settings["structured_outputs"] = StructuredOutputsParams(**settings["structured_outputs"])
        return SamplingParams(**settings)


class _Client(vllm_client.VLLMClient):
    """TRL's client of a server, with weights that travel by torch.distributed."""

    def __init__(self, url: str, group_port: int, seconds: float) -> None:
        with mock.patch.object(vllm_client, "is_vllm_available", lambda: True):
            super().__init__(url, group_port=group_port, connection_timeout=seconds)
        if (config := self.get_server_info()["weight_transfer_config"]) is None:
            raise ConfigError('Start the server with --weight-transfer-config \'{"backend": "nccl"}\'.')
        host, world_size = self._own_address(), self.get_world_size() + 1
        info = {"master_address": host, "master_port": group_port, "rank_offset": 1, "world_size": world_size}
        with ThreadPoolExecutor(1) as thread:
            joined = thread.submit(self._post, f"{self.base_url}/init_weight_transfer_engine", json={"init_info": info})
            try:
                self._group = BroadcastGroup(config["backend"], host, group_port, 0, world_size, seconds)
            finally:
                joined.result()  # the server's reason says more than a timeout

    def _get(self, url: str, **kwargs: Any) -> Any:
        if key := os.environ.get("TOKENLOOM_API_KEY"):  # here, since the constructor makes the session and uses it
            self.session.headers["Authorization"] = f"Bearer {key}"
        return super()._get(url, **kwargs)

    def _own_address(self) -> str:
        """On the network that leads to the server. Connecting a datagram socket sends nothing."""
        family, kind, _, _, address = socket.getaddrinfo(self.host, self.group_port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]

    def update_named_params(self, metadata: list[tuple[str, str, list[int]]], params: Iterable[Any]) -> None:
        names, dtypes, shapes = map(list, zip(*metadata, strict=True))
        body = {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}}
        self._start_weight_update()
        with ThreadPoolExecutor(1) as thread:
            received = thread.submit(self._post, f"{self.base_url}/update_weights", json=body)
            try:
                for (_, tensor), (_, dtype, _) in zip(params, metadata, strict=True):
                    self._send(tensor, getattr(torch, dtype))
            finally:
                received.result()
        self._finish_weight_update()

    def _send(self, tensor: Tensor, dtype: torch.dtype) -> None:
        self._group.broadcast(tensor.detach().to(self._group.device, dtype).contiguous())
