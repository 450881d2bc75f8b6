"""From a checkpoint's quantization_config, or from --quantization, to a scheme."""

import re
from collections.abc import Callable
from typing import Any

from tokenloom.core.errors import ConfigError, ModelError, one_line
from tokenloom.kernels.matrix import Format
from tokenloom.quant import methods
from tokenloom.quant.encodings import Bytes
from tokenloom.quant.integer_encodings import PackedIntegers
from tokenloom.quant.methods import ALL, HEAD, QuantizationConfig, UnsupportedError
from tokenloom.quant.scheme import Rule, Scheme

_METHODS: dict[str, Callable[[QuantizationConfig], list[Rule]]] = {
    "fp8": methods.fp8,
    "mxfp4": methods.mxfp4,
    "compressed-tensors": methods.compressed_tensors,
    "awq": methods.awq,
    "gptq": methods.gptq,
    "auto-round": methods.auto_round,
    "modelopt": methods.modelopt,
}
_AT_LOAD = {
    "fp8": Bytes(Format("fp8")),
    "int8": Bytes(Format("int8")),
    "int4": PackedIntegers(Format("int4", 1, 128, zero_points=True)),
}
_DELTA_GATES = (
    r".*\.in_proj_(a|b|ba)$"  # a few rows that steer a recurrent state; makers of 4-bit releases keep them too
)
# vLLM's names for --quantization that are not a method's, nor begin with one as awq_marlin does.
_OTHER_NAMES = {"marlin": ("gptq",), "moe_wna16": ("awq", "gptq"), "inc": ("auto-round",)}
_INSTEAD = (
    "Take a release in fp8, compressed-tensors, AWQ, GPTQ, AutoRound or ModelOpt, "
    "or the 16-bit one with --quantization fp8, int8 or int4."
)


def choose_scheme(model: str, config: Any, asked: str | None) -> Scheme | None:
    """`config` is the checkpoint's quantization_config, and `asked` the --quantization flag."""
    scheme = _read(model, config) if config else None
    if scheme is None or not scheme.encodings:  # a config may speak of the KV cache alone
        if asked is None:
            return None
        if asked not in _AT_LOAD:
            raise ConfigError(
                f"--quantization {asked} is not supported for a checkpoint in 16 bits; fp8, int8 and int4 are."
            )
        kept = [*HEAD, _DELTA_GATES] if asked == "int4" else HEAD
        return Scheme(asked, (Rule.of(kept, None), Rule.of(ALL, _AT_LOAD[asked])), at_load=True)
    kinds = sorted({encoding.format.kind for encoding in scheme.encodings})
    if asked and not (
        asked in kinds or asked.startswith(scheme.method) or scheme.method in _OTHER_NAMES.get(asked, ())
    ):
        raise ConfigError(f"{model} is already quantised ({', '.join(kinds)}). Leave out --quantization {asked}.")
    return scheme


def _read(model: str, config: Any) -> Scheme:
    try:
        method = _method(config)
        if method not in _METHODS:
            raise UnsupportedError(repr(method))
        for rotation in ("rotation_config", "spinquant_config"):  # AutoRound's, which it saves under any method
            if config.get(rotation):
                raise UnsupportedError(f"{method} with rotated activations ({rotation})")
        return Scheme(method, tuple(_METHODS[method](config)))
    except UnsupportedError as error:
        raise ModelError(
            f"{model} is quantised in the format {error.format}, which is not supported. {error.instead or _INSTEAD}"
        ) from None
    except KeyError as error:
        raise ModelError(f"The quantization_config of {model} is not valid: it lacks {error}.") from None
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise ModelError(f"The quantization_config of {model} is not valid: {one_line(error)[:300]}.") from None


def _method(config: QuantizationConfig) -> str:
    method = str(config.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in config):
        return "modelopt"
    if not method and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return "bitsandbytes"
    if not method and "bits" in config and "group_size" in config:
        return "mlx"
    if not method:
        raise KeyError("quant_method")
    return "auto-round" if method in ("intel/auto-round", "auto_round") else method
