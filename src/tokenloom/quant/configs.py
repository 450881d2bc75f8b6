"""From a checkpoint's quantization_config, or from --quantization, to a scheme."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.kernels.matrix import MXFP4, Format
from tokenloom.quant.encodings import Bytes, GptOssBlocks
from tokenloom.quant.scheme import Rule, Scheme

_SUPPORTED = "fp8, compressed-tensors (fp8 and int8) and mxfp4"
_ALL = [""]


def choose_scheme(model: str, config: Mapping[str, Any] | None, asked: str | None) -> Scheme | None:
    """`config` is the checkpoint's quantization_config, and `asked` the --quantization flag."""
    if not config:
        if asked is None:
            return None
        if asked not in ("fp8", "int8"):
            raise ConfigError(f"--quantization {asked} is not supported for a checkpoint in 16 bits; fp8 and int8 are.")
        return Scheme(asked, (Rule.of(_ALL, Bytes(Format("fp8" if asked == "fp8" else "int8"))),), at_load=True)
    try:
        scheme = _parse(config.get("quant_method", "unnamed"), config)
    except ModelError as error:
        raise ModelError(
            f"{model} is quantised in the format {error}, which is not supported. These are: {_SUPPORTED}."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise ModelError(f"The quantization_config of {model} is not valid: {error!r}.") from None
    kind = scheme.encodings[0].format.kind
    if asked not in (None, scheme.method, kind):
        raise ConfigError(f"{model} is already quantised ({kind}). Leave out --quantization {asked}.")
    return scheme


def _parse(method: str, config: Mapping[str, Any]) -> Scheme:
    if method == "compressed-tensors":
        ignored = [name[3:] if name.startswith("re:") else re.escape(name) + "$" for name in config.get("ignore") or ()]
        return Scheme(method, (Rule.of(ignored, None), Rule.of(_ALL, Bytes(_compressed_format(config)))))
    if method not in ("fp8", "mxfp4"):
        raise ModelError(repr(method))
    if config.get("fmt") not in (None, "e4m3", "e4m3fn", "float8_e4m3fn"):
        raise ModelError(f"fp8 {config['fmt']!r}")
    # A name stands for whole parts of a module's path, anywhere in it.
    names = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    ignored = [r"(.*\.)?" + ".*".join(map(re.escape, name.split("*"))) + r"(\.|$)" for name in names]
    if method == "mxfp4":
        return Scheme(method, (Rule.of(ignored, None), Rule.of([r".*\.experts\."], GptOssBlocks(MXFP4))))
    encoding = Bytes(_blocks("fp8", config.get("weight_block_size")))
    return Scheme(method, (Rule.of(ignored, None), Rule.of(_ALL, encoding)))


def _compressed_format(config: Mapping[str, Any]) -> Format:
    packing = config.get("format", "naive-quantized")
    if packing not in ("float-quantized", "int-quantized", "naive-quantized"):
        raise ModelError(f"compressed-tensors {packing!r}")
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ModelError("compressed-tensors with transforms or sparsity")
    formats = set()
    for group in config["config_groups"].values():
        weights = group["weights"]
        number, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
        symmetry = "symmetric" if weights.get("symmetric", True) else "asymmetric"
        if bits != 8 or symmetry != "symmetric" or strategy not in (None, "tensor", "channel", "block"):
            raise ModelError(f"compressed-tensors with {symmetry} {number}{bits} weights by {strategy}")
        formats.add(_blocks("int8" if number == "int" else "fp8", strategy == "block" and weights["block_structure"]))
    if len(formats) != 1:
        raise ModelError(f"compressed-tensors with {len(formats)} kinds of weights")
    return formats.pop()


def _blocks(kind: Literal["fp8", "int8"], size: Any) -> Format:
    """One scale for a whole tensor is kept as one for each row."""
    if not size:
        return Format(kind)
    rows, columns = map(int, size)
    if min(rows, columns) < 1:
        raise ValueError(f"blocks of {rows} x {columns}")
    return Format(kind, rows, columns)
