"""Checks `fused_moe`'s arguments. Each error names the one that is wrong."""

import torch
from torch import Tensor

from tokenloom.kernels.matrix import Format, Matrix
from tokenloom.kernels.ops.experts import Experts
from tokenloom.kernels.ops.routing import Routing
from tokenloom.moe.pipeline import Routed

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_FORMATS = {torch.int8: Format("int8"), torch.float8_e4m3fn: Format("fp8")}

Projection = tuple[Tensor, Tensor | None, Tensor | None]  # weight, scale and bias


def _require(name: str, tensor: Tensor, shape: list[int], device: torch.device, meaning: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if list(tensor.shape) != shape:
        raise ValueError(f"{name} must have the shape {shape} ({meaning}), not {list(tensor.shape)}.")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, and hidden_states on {device}.")


def checked_routing(routing: Routing) -> Routing:
    counts = {name: getattr(routing, name) for name in ("top_k", "group_count", "k_group")}
    for name, count in ({"num_experts": routing.experts} | counts).items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a whole number above 0, not {count!r}.")
    if routing.scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"routing_method must be 'softmax' or 'sigmoid', not {routing.scoring!r}.")
    if problem := routing.problem():
        raise ValueError(f"{problem}.")
    return routing


def checked_tokens(x: Tensor, logits: Tensor, correction: Tensor | None, experts: int) -> tuple[Tensor, Tensor]:
    """Both as flat rows."""
    if not x.ndim or not x.shape[-1] or x.dtype not in _FLOATS:
        raise ValueError(f"hidden_states must be [..., H] in float32 or 16 bits, not {list(x.shape)} in {x.dtype}.")
    _require("router_logits", logits, [*x.shape[:-1], experts], x.device, "the tokens, then num_experts")
    if correction is not None:
        _require("e_score_correction_bias", correction, [experts], x.device, "num_experts")
    return x.reshape(-1, x.shape[-1]), logits.reshape(-1, experts)


def checked_experts(x: Tensor, held: int, up: Projection, down: Projection) -> Experts:
    hidden = x.shape[1]
    if up[0].ndim != 3 or up[0].shape[2] % 2:
        raise ValueError(f"w13_weight must be [E_local, H, 2I], not {list(up[0].shape)}.")
    width = up[0].shape[2] // 2
    if down[0].dtype != up[0].dtype:
        raise ValueError(f"w2_weight is {down[0].dtype}, and w13_weight {up[0].dtype}; they must be alike.")
    share = "this rank's share of num_experts"
    w13, w13_bias = _projection("w13", x, [held, hidden, 2 * width], f"{share}, H of hidden_states, 2I", *up)
    w2, w2_bias = _projection("w2", x, [held, width, hidden], f"{share}, I, H", *down)
    return Experts(w13, w2, w13_bias, w2_bias)


def _projection(
    name: str, x: Tensor, shape: list[int], meaning: str, weight: Tensor, scale: Tensor | None, bias: Tensor | None
) -> tuple[Matrix, Tensor | None]:
    _require(f"{name}_weight", weight, shape, x.device, meaning)
    format = _FORMATS.get(weight.dtype)
    if format is None and weight.dtype != x.dtype:
        raise ValueError(f"{name}_weight must be {x.dtype} as hidden_states is, or int8 or e4m3, not {weight.dtype}.")
    if (format is None) != (scale is None):
        raise ValueError(
            f"{name}_weight_scale goes with int8 or e4m3 weights, always and only; these are {weight.dtype}."
        )
    for suffix, vector in (("weight_scale", scale), ("bias", bias)):
        if vector is not None:
            _require(f"{name}_{suffix}", vector, [shape[0], shape[2]], x.device, "one for each output channel")
    scales = None if scale is None else scale.float().contiguous()[..., None]
    return Matrix(weight.mT, scales, format), None if bias is None else bias.to(x.dtype).contiguous()


def checked_routes(chosen: tuple[Tensor, Tensor], tokens: int, routing: Routing) -> Routed:
    name = "custom_routing_function"
    if not (isinstance(chosen, tuple | list) and len(chosen) == 2 and all(isinstance(part, Tensor) for part in chosen)):
        raise ValueError(f"{name} must return two tensors: weights and ids.")
    weights, ids = chosen
    for what, part in (("weights", weights), ("ids", ids)):
        _require(f"The {what} of {name}", part, [tokens, routing.top_k], weights.device, "tokens, top_k")
    if ids.is_floating_point():
        raise ValueError(f"{name} must return weights first and integer ids second, not ids in {ids.dtype}.")
    is_capturing = ids.is_cuda and torch.cuda.is_current_stream_capturing()
    if not is_capturing and ((ids < 0) | (ids >= routing.experts)).any():
        raise ValueError(f"{name} returned ids outside 0 to {routing.experts - 1}.")
    return Routed((weights.float() * routing.scale).contiguous(), ids.int().contiguous())
