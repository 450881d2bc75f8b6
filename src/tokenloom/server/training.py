"""vLLM's routes for training loops. Their bodies are JSON, and no tensor travels in them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response

from tokenloom.core.control import JoinTrainer, ReceiveWeights, TensorHeader
from tokenloom.core.errors import ConfigError, InvalidRequestError, ModelError, NotEnoughMemoryError
from tokenloom.core.options import EngineOptions
from tokenloom.server.delivery import json_response
from tokenloom.server.encoding import Json
from tokenloom.server.errors import ApiError
from tokenloom.session.training import Training
from tokenloom.text.json_input import read_json
from tokenloom.text.messages import convert

T = TypeVar("T")

_NOT_PACKED = (
    "packed is vLLM's own wire format, which is not supported. Send each tensor by torch.distributed, as "
    "tokenloom.trl does, or give a weight_dir."
)


class _Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class _InitInfo(_Body, kw_only=True):
    master_address: str
    master_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, msgspec.Meta(ge=1, le=2**20)] = 1
    world_size: Annotated[int, msgspec.Meta(ge=2, le=2**20)]
    packed: bool = False


class _InitBody(_Body):
    init_info: _InitInfo


class _UpdateInfo(_Body):
    names: list[str]
    dtype_names: list[str]
    shapes: list[Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=2**40)]], msgspec.Meta(max_length=16)]]
    packed: bool = False


class _UpdateBody(_Body):
    update_info: _UpdateInfo | None = None
    weight_dir: str | None = None


class _StartBody(_Body):
    is_checkpoint_format: bool = True


class _FinishBody(_Body):
    partial: bool = False


class _Call:
    """A request's query and body."""

    def __init__(self, request: Request, body: bytes) -> None:
        self._query, self._body = request.query_params, body

    def body(self, shape: type[T]) -> T:
        return convert(read_json(self._body) if self._body.strip() else {}, shape, "body")

    def query(self, **defaults: Any) -> list[Any]:
        """The values of these parameters, each of its default's type."""
        if unknown := [name for name in self._query if name not in defaults]:
            raise InvalidRequestError(f"The parameter {unknown[0]:.80} is not supported.", unknown[0][:80])
        self.body(_Body)
        return [self._value(name, default) for name, default in defaults.items()]

    def _value(self, name: str, default: Any) -> Any:
        if name not in self._query:
            return default
        try:
            given = self._query.getlist(name) if isinstance(default, list) else self._query[name]
            return msgspec.convert(given, type(default), strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"Bad value for {name}: {error}.", name) from None


class _Routes:
    def __init__(self, training: Training, options: EngineOptions) -> None:
        self._training, self._options = training, options

    def sleep(self, call: _Call) -> Json:
        self._training.sleep(*call.query(level=1, mode="abort"))
        return {"status": "sleeping"}

    def wake_up(self, call: _Call) -> Json:
        self._training.wake_up(*call.query(tags=["weights", "kv_cache"]))
        return {"status": "sleeping" if self._training.asleep else "awake"}

    def is_sleeping(self, call: _Call) -> Json:
        return {"is_sleeping": bool(self._training.asleep)}

    def pause(self, call: _Call) -> Json:
        mode, waits, clear_cache = call.query(mode="abort", wait_for_inflight_requests=False, clear_cache=True)
        self._training.pause("wait" if waits else mode, clear_cache)
        return {"status": "paused"}

    def resume(self, call: _Call) -> Json:
        self._training.resume()
        return {"status": "resumed"}

    def is_paused(self, call: _Call) -> Json:
        return {"is_paused": self._training.is_paused}

    def reset_prefix_cache(self, call: _Call) -> Json:
        """Running requests and the tier in host memory are always reset too."""
        call.query(reset_running_requests=True, reset_external=True)
        self._training.reset_prefix_cache()
        return {"success": True}

    def reset_encoder_cache(self, call: _Call) -> Json:
        self._training.reset_encoder_cache()
        return {"success": True}

    def server_info(self, call: _Call) -> Json:
        options = self._options
        model = {"model": options.model, "dtype": options.dtype, "return_sampling_mask": False}
        model |= {"logprobs_mode": options.logprobs_mode, "max_logprobs": options.max_logprobs}
        return {"vllm_config": {"weight_transfer_config": options.weight_transfer_config, "model_config": model}}

    def get_world_size(self, call: _Call) -> Json:
        [all_groups] = call.query(include_dp=True)
        return {"world_size": self._options.world_size if all_groups else self._options.tensor_parallel_size}

    def init_weight_transfer_engine(self, call: _Call) -> Json:
        info = call.body(_InitBody).init_info
        if info.packed:
            raise InvalidRequestError(_NOT_PACKED, "packed")
        command = JoinTrainer(info.master_address, info.master_port, info.rank_offset, info.world_size)
        self._training.join_trainer(command)
        return {"message": "The trainer is joined."}

    def start_weight_update(self, call: _Call) -> Json:
        if not call.body(_StartBody).is_checkpoint_format:
            raise InvalidRequestError("Weights must have transformers' names and shapes.", "is_checkpoint_format")
        self._training.start_update()
        return {"message": "The update is started."}

    def update_weights(self, call: _Call) -> Json:
        match call.body(_UpdateBody):
            case _UpdateBody(update_info=None, weight_dir=str() as folder):
                self._training.update_weights(folder)
            case _UpdateBody(update_info=_UpdateInfo() as info, weight_dir=None):
                if info.packed:
                    raise InvalidRequestError(_NOT_PACKED, "packed")
                if not len(info.names) == len(info.dtype_names) == len(info.shapes):
                    raise InvalidRequestError("names, dtype_names and shapes differ in length.", "update_info")
                self._training.send(
                    [ReceiveWeights(list(map(TensorHeader, info.names, info.dtype_names, info.shapes)))]
                )
            case _:
                raise InvalidRequestError("Give either update_info or weight_dir.", "update_info")
        return {"message": "The weights are written."}

    def finish_weight_update(self, call: _Call) -> Json:
        self._training.finish_update(call.body(_FinishBody).partial)
        return {"message": "The update is finished."}


def add_training_routes(
    app: FastAPI,
    training: Training,
    options: EngineOptions,
    is_asked_for: bool,
    read_body: Callable[[Request], Awaitable[bytes]],
) -> None:
    """Whoever can call them can stop the server or replace its model, so each needs a flag."""

    def add(method: str, handler: Callable[[_Call], Json]) -> None:
        async def route(request: Request) -> Response:
            call = _Call(request, await read_body(request))
            try:
                return json_response(await asyncio.to_thread(handler, call))
            except (ConfigError, ModelError) as error:
                raise ApiError(400, str(error)) from None
            except NotEnoughMemoryError as error:
                raise ApiError(503, str(error), "out_of_memory") from None

        app.add_api_route(f"/{handler.__name__}", route, methods=[method], name=handler.__name__.replace("_", " "))

    routes, trains = _Routes(training, options), is_asked_for or options.weight_transfer_config is not None
    if trains or options.enable_sleep_mode:
        add("GET", routes.is_sleeping)
        add("POST", routes.sleep)
        add("POST", routes.wake_up)
    if trains:
        for handler in (routes.server_info, routes.get_world_size, routes.is_paused):
            add("GET", handler)
        for handler in (
            routes.pause,
            routes.resume,
            routes.reset_prefix_cache,
            routes.reset_encoder_cache,
            routes.init_weight_transfer_engine,
            routes.start_weight_update,
            routes.update_weights,
            routes.finish_weight_update,
        ):
            add("POST", handler)
