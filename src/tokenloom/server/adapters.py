"""vLLM's routes that load and unload LoRA adapters, and its metric of those in use."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.lora_request import LoRARequest
from tokenloom.server.bodies import Body, read_body
from tokenloom.server.encoding import Json
from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import ServedModel
from tokenloom.server.limits import check_limit
from tokenloom.session.session import Session

_LONGEST_PATH = 4096


class LoadBody(Body, kw_only=True):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadBody(Body, kw_only=True):
    lora_name: str


def load_adapter(data: Any, served: ServedModel) -> Json:
    _check_allowed(served)
    body = read_body(data, LoadBody)
    check_limit("The length of lora_name", len(body.lora_name), served.limits.name_length, "lora_name")
    check_limit("The length of lora_path", len(body.lora_path), _LONGEST_PATH, "lora_path")
    if not body.lora_name.isprintable():
        raise InvalidRequestError("lora_name has a character that cannot be printed.", "lora_name")
    if body.lora_name in served.names:
        raise InvalidRequestError(f"{body.lora_name} is the base model's name. Choose another.", "lora_name")
    request = LoRARequest(body.lora_name, 0, body.lora_path, load_inplace=body.load_inplace)
    served.session.adapters.add(request, may_unpickle=False)
    return {"message": f"Success: LoRA adapter '{body.lora_name}' added successfully."}


def unload_adapter(data: Any, served: ServedModel) -> Json:
    _check_allowed(served)
    name = read_body(data, UnloadBody).lora_name
    if not served.session.adapters.remove(name):
        raise ApiError(404, f"The adapter {name:.200} is not loaded.", "model_not_found", "lora_name")
    return {"message": f"Success: LoRA adapter '{name}' removed successfully."}


def _check_allowed(served: ServedModel) -> None:
    """Whoever may load an adapter can have the server read any folder, and change what other clients get."""
    if not served.updates_adapters:
        flags = "--enable-lora and --allow-runtime-lora-updating (or VLLM_ALLOW_RUNTIME_LORA_UPDATING=1)"
        raise ApiError(404, f"This route is off. Start the server with {flags}.")


class AdapterCollector(Collector):
    """What routers read to send a request where its adapter already runs."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def collect(self) -> Iterator[Metric]:
        if not self._session.adapters.is_enabled:
            return
        running: set[str] = set()
        waiting: set[str] = set()
        for reply in self._session.unfinished:
            if reply.adapter is not None:
                (running if reply.token_ids else waiting).add(reply.adapter.request.name)
        labels = {
            "max_lora": str(self._session.frontend.options.max_loras),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        about = "The adapters of replies that have a token, and of those that have none yet. Its value is the time."
        info = GaugeMetricFamily("tokenloom:lora_requests_info", about, labels=list(labels))
        info.add_metric(list(labels.values()), time.time())
        yield info
