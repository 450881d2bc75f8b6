"""Which kernels the batch-invariant mode runs.

An op has one kernel for all token counts. On a GPU that is the one named here, or on Hopper the Gluon GEMM, and on a
CPU the op's reference on invariant arithmetic. Every other kernel is passed over, a plug-in's and a new op's too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tokenloom.core.errors import ConfigError
from tokenloom.kernels.invariant import references
from tokenloom.kernels.invariant.arithmetic import invariant
from tokenloom.kernels.invariant.tiles import UNSPLIT_HOPPER_TILING, UNSPLIT_TILING
from tokenloom.kernels.op import Function, Kernel, Op, Platform, Tiling
from tokenloom.kernels.ops import experts, linear, routing

_ATTENTION, _RECURRENT = "tokenloom.kernels.invariant.gpu_attention", "tokenloom.kernels.invariant.gpu_recurrent"


class _Variant(NamedTuple):
    """One of an op's own kernels, as it is or with another function, tiling or refusal."""

    name: str = "triton"
    target: str | None = None
    tiling: Tiling[Any] | None = None
    refuses: Callable[[Platform, Any], str | None] | None = None


def _token_experts_refuses(platform: Platform, case: experts.ExpertsCase) -> str | None:
    if case.format or case.dtype.itemsize != 2:
        return "under --batch-invariant it takes 16-bit experts"
    return experts.token_refuses(platform, case)


# These reduce within one token, in a program whose shape the token count does not change.
_AS_THEY_ARE = (
    "activate", "add_rms_norm", "cache_latents", "combine", "group_rms_norm", "head_linear", "host_rows", "logprobs",
    "lora", "output_gate", "penalize", "quantize_rows", "rms_norm_add", "silu_and_mul", "sort_by_expert",
    "swiglu",
)  # fmt: skip
VARIANTS = dict.fromkeys(_AS_THEY_ARE, _Variant()) | {
    "linear": _Variant("triton_skinny", tiling=UNSPLIT_TILING),
    "quantized_linear": _Variant("triton_tiles", tiling=UNSPLIT_TILING),
    "router_logits": _Variant("triton_tiles", tiling=UNSPLIT_TILING),
    "grouped_linear": _Variant(tiling=UNSPLIT_TILING),
    "rotate_and_cache": _Variant(target=f"{_ATTENTION}:rotate_and_cache"),
    "prefill_attention": _Variant(target=f"{_ATTENTION}:prefill_attention"),
    "decode_attention": _Variant(target=f"{_ATTENTION}:decode_attention"),
    "absorbed_attention": _Variant(target=f"{_ATTENTION}:absorbed_attention"),
    "delta_prefill": _Variant(target=f"{_RECURRENT}:delta_prefill"),
    "delta_decode": _Variant(target=f"{_RECURRENT}:delta_decode"),
    "delta_settle": _Variant(target=f"{_RECURRENT}:delta_commit"),
    "mamba_conv": _Variant(target=f"{_RECURRENT}:mamba_conv"),
    "mamba_scan": _Variant(target=f"{_RECURRENT}:mamba_scan"),
    "route": _Variant(target="tokenloom.kernels.invariant.gpu_routing:route"),
    "sample": _Variant(target="tokenloom.kernels.invariant.gpu_sampling:sample"),
    "token_experts": _Variant(
        target="tokenloom.kernels.invariant.gpu_experts:token_experts", refuses=_token_experts_refuses
    ),
}
# By op, why its kernel "gluon" cannot run a shape, at whichever token count.
ON_HOPPER: dict[str, Callable[[Platform, Any], str | None]] = {
    "linear": linear.gluon_cannot,
    "quantized_linear": linear.gluon_cannot,
    "router_logits": routing.gluon_cannot,
    "grouped_linear": experts.gluon_cannot,
}
_REFERENCES: dict[str, Function] = {
    "absorbed_attention": references.absorbed_attention,
    "delta_prefill": references.delta_prefill,
    "delta_decode": references.delta_decode,
    "delta_settle": references.delta_commit,
    "mamba_scan": references.mamba_scan,
    "route": references.route,
}
# Layers do without these. Each is a second method, which rounds otherwise and pays only at some token counts.
WITHHELD = {
    "all_reduce_add_norm", "delta_deferred", "expanded_attention", "grouped_gate_up", "rms_norm_quantize",
    "scaled_gate_up", "scaled_linear",
}  # fmt: skip
# For one token, `token_experts` repeats the arithmetic of these ops' own kernels, and of no others.
_TWINNED = {"grouped_linear", "combine"}
# Either of a group's ops may compute a token, by the step that it falls into. So they need kernels of one kind.
_ALIKE = (
    ("rotate_and_cache", "prefill_attention", "decode_attention"),
    ("delta_prefill", "delta_decode", "delta_settle", "output_gate"),
)
# On a GPU, one of these would meet a Triton kernel of its group, or PyTorch's scan, which has no fixed order there.
_REFERENCE_NEEDS_A_CPU = {"sample", *_ALIKE[0], *_ALIKE[1]}


def kernels_of(
    op: Op[Any], plugins: Sequence[Kernel[Any]], reference: Kernel[Any], overrides: Mapping[str, str]
) -> list[Kernel[Any]]:
    """The op's kernels in this mode. Those that it passes over stay listed, so that the registry can say why."""
    own = [_in_the_mode(op, kernel) for kernel in op.kernels]
    if op is experts.TOKEN_EXPERTS and _TWINNED & overrides.keys():
        own = [_passed_over(kernel) for kernel in own]
    reference = replace(reference, target=invariant(_REFERENCES.get(op.name, op.reference)))
    if op.name in _REFERENCE_NEEDS_A_CPU:
        reference = replace(reference, refuses=_needs_a_cpu)
    return [*own, *map(_passed_over, plugins), reference]


def check_overrides(overrides: Mapping[str, str], reference_name: str) -> None:
    for op_name in WITHHELD & overrides.keys():
        raise ConfigError(f"--batch-invariant does without the op {op_name}, so --kernels cannot name it.")
    if experts.TOKEN_EXPERTS.name in overrides:
        raise ConfigError("Under --batch-invariant, token_experts follows grouped_linear, so --kernels cannot name it.")
    for group in _ALIKE:
        if len({overrides.get(op_name, reference_name) for op_name in group}) > 1:
            raise ConfigError(f"Under --batch-invariant, --kernels must name one kernel for all of {', '.join(group)}.")


def _in_the_mode(op: Op[Any], kernel: Kernel[Any]) -> Kernel[Any]:
    if kernel.name == "gluon" and op.name in ON_HOPPER:
        return replace(kernel, priority=20, refuses=ON_HOPPER[op.name], tiling=UNSPLIT_HOPPER_TILING)
    if (variant := VARIANTS.get(op.name)) is None or kernel.name != variant.name:
        return _passed_over(kernel)
    kernel = replace(kernel, refuses=variant.refuses or partial(_refuses_one_token, kernel.refuses))
    if variant.target is not None:
        return replace(kernel, target=variant.target, tiling=None)
    return replace(kernel, tiling=variant.tiling)


def _refuses_one_token(refuses: Callable[[Platform, Any], str | None], platform: Platform, case: Any) -> str | None:
    """A kernel that takes one token takes any number: its limit is where another would be faster."""
    return refuses(platform, replace(case, tokens=1))


def _passed_over(kernel: Kernel[Any]) -> Kernel[Any]:
    return replace(kernel, refuses=lambda platform, case: "it does not keep the promise of --batch-invariant")


def _needs_a_cpu(platform: Platform, case: Any) -> str | None:
    return None if platform.device_type == "cpu" else "it keeps the promise of --batch-invariant only on a CPU"
