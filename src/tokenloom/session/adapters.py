"""The LoRA adapters that a session has loaded, by name."""

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.core.control import LoadAdapter, UnloadAdapter
from tokenloom.core.errors import ConfigError, InvalidRequestError, ModelError
from tokenloom.core.lora_request import LoRARequest
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineClient
from tokenloom.loading.adapter_config import CONFIG_FILE, locate_adapter

_KEPT_BY_RESOLVE = 32  # a training loop may bring a new name at every step


@dataclass(frozen=True, eq=False)
class Adapter:
    """One reading of an adapter's files. The ranks keep its weights for as long as anything refers to this object."""

    key: str
    request: LoRARequest
    file: Path
    stamp: object  # of its files when they were read


class AdapterRegistry:
    """Loads adapters on all ranks. Any thread may call it.

    Replies hold their `Adapter`, so those under way end with the weights that they began with, whatever becomes of
    the name. The ranks free what nothing holds at the next load or unload.
    """

    def __init__(self, engine: EngineClient, options: EngineOptions) -> None:
        self.is_enabled = options.enable_lora
        self._engine = engine
        self._kept = max(_KEPT_BY_RESOLVE, options.max_loras)
        self._named: dict[str, Adapter] = {}
        self._unused_keys: deque[str] = deque()
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()  # for changes; a look-up never waits for a load

    @property
    def names(self) -> list[str]:
        return list(self._named)

    def get(self, name: str) -> Adapter | None:
        return self._named.get(name)

    def add(self, request: LoRARequest, may_unpickle: bool = True) -> None:
        """With `load_inplace` it may replace the name's adapter, which stays if the new one cannot be loaded."""
        with self._lock:
            if request.name in self._named and not request.load_inplace:
                message = f"The adapter {request.name} has already been loaded. To replace it, set load_inplace."
                raise InvalidRequestError(message, "lora_name")
            self._named[request.name] = self._load(request, may_unpickle)
            self._free_unused()

    def remove(self, name: str) -> bool:
        """Whether there was such an adapter."""
        with self._lock:
            was_loaded = self._named.pop(name, None) is not None
            self._free_unused()
            return was_loaded

    def resolve(self, request: LoRARequest | None) -> Adapter | None:
        """A caller's adapter, loaded if need be. Those that have gone unused the longest make room."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise InvalidRequestError(f"lora_request must be a LoRARequest, not {request!r:.100}.", "lora_request")
        with self._lock:
            adapter = self._named.get(request.name)
            if adapter is None or not _serves(adapter, request):
                adapter = self._load(request)
            self._named.pop(request.name, None)
            self._named[request.name] = adapter
            for name in self.names[: -self._kept]:
                del self._named[name]
            self._free_unused()
            return adapter

    def resolve_each(self, requests: Any, prompts: int) -> list[Adapter | None]:
        """For one request that all prompts share, or a list with one or None for each."""
        if not isinstance(requests, list | tuple):
            return [self.resolve(requests)] * prompts
        if len(requests) != prompts:
            message = f"There are {prompts} prompts, but lora_request lists {len(requests)}."
            raise InvalidRequestError(message, "lora_request")
        if not all(isinstance(request, LoRARequest | None) for request in requests):
            raise InvalidRequestError("lora_request must list a LoRARequest or None for each prompt.", "lora_request")
        adapters = {request: self.resolve(request) for request in dict.fromkeys(requests)}
        return [adapters[request] for request in requests]

    def _load(self, request: LoRARequest, may_unpickle: bool = True) -> Adapter:
        if not self.is_enabled:
            raise InvalidRequestError("Adapters need --enable-lora (enable_lora=True).", "lora_request")
        try:
            file = locate_adapter(request.path)
            if file.suffix != ".safetensors" and not may_unpickle:
                raise ModelError(f"{file.name} is a pickle. Save it as safetensors, or name it in --lora-modules.")
            adapter = Adapter(str(next(self._numbers)), request, file, _stamp(file))
            try:
                self._engine.control(LoadAdapter(adapter.key, str(file)))
            except ModelError:
                self._engine.control(UnloadAdapter(adapter.key))  # some ranks may have taken it
                raise
        except (ModelError, OSError, UnicodeError) as error:
            raise InvalidRequestError(f"The adapter {request.name} cannot be loaded: {error}", "lora_path") from None
        weakref.finalize(adapter, self._unused_keys.append, adapter.key)
        return adapter

    def _free_unused(self) -> None:
        while self._unused_keys:
            self._engine.control(UnloadAdapter(self._unused_keys.popleft()))


def _serves(adapter: Adapter, request: LoRARequest) -> bool:
    if (adapter.request.adapter_id, adapter.request.path) != (request.adapter_id, request.path):
        return False
    return not request.load_inplace or adapter.stamp == _stamp(adapter.file)


def _stamp(file: Path) -> object:
    """What changes when an adapter is saved again."""
    stats = [path.stat() for path in (file, file.with_name(CONFIG_FILE)) if path.exists()]
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False  # vLLM must be told how experts are stored; here the tensors' names tell


def read_lora_modules(values: Sequence[str] | None, options: EngineOptions, names: Sequence[str]) -> list[LoRARequest]:
    """The values of --lora-modules, checked as far as that needs no model. `names` are the model's own."""
    if values and not options.enable_lora:
        raise ConfigError("--lora-modules needs --enable-lora.")
    requests: list[LoRARequest] = []
    for module in (module for value in values or () for module in _read_modules(value)):
        if module.name in (*names, *(request.name for request in requests)):
            raise ConfigError(f"--lora-modules names {module.name}, which is already a model's or an adapter's name.")
        locate_adapter(module.path)
        requests.append(LoRARequest(module.name, len(requests) + 1, module.path, module.base_model_name))
    return requests


def allows_updates(has_flag: bool, options: EngineOptions) -> bool:
    """Whether a server's clients may load and unload adapters. vLLM's environment variable stands for the flag."""
    if has_flag and not options.enable_lora:
        raise ConfigError("--allow-runtime-lora-updating needs --enable-lora.")
    is_set = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")
    return options.enable_lora and (has_flag or is_set)


def _read_modules(value: str) -> list[_Module]:
    forms = '--lora-modules takes NAME=PATH, or JSON such as {"name": "sql", "path": "adapters/sql"}'
    name, _, path = value.partition("=")
    try:
        is_json = value.lstrip().startswith(("{", "["))
        read = msgspec.json.decode(value, type=_Module | list[_Module]) if is_json else _Module(name, path)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{forms}. {value} is neither: {error}.") from None
    modules = read if isinstance(read, list) else [read]
    if not all(module.name and module.path for module in modules):
        raise ConfigError(f"{forms}. {value} lacks a name or a path.")
    return modules
