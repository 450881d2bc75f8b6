"""What each maker's quantization_config says: for each `quant_method`, the rules of its scheme.

A config that is malformed raises whatever reading it raises, which configs.py turns into one line.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokenloom.kernels.matrix import MXFP4, NVFP4, Format
from tokenloom.quant.encodings import Bytes, Encoding, GptOssBlocks, ModelOptFp4, PackedFp4
from tokenloom.quant.integer_encodings import INSTEAD_OF_ACTIVATION_ORDER, Awq, Gptq, PackedIntegers, UnpackedInt4
from tokenloom.quant.scheme import Rule

QuantizationConfig = Mapping[str, Any]

ALL, HEAD = [""], ["lm_head$"]
_EMBEDDINGS = [r".*\.(embed_tokens\w*|embeddings)$"]
_MXFP8 = Format("fp8", 1, 32, weights_only=True)  # scaling a product every 32 columns leaves W8A8 no gain
_MODELOPT: dict[str, Encoding] = {
    "FP8": Bytes(Format("fp8")),
    "FP8_PER_CHANNEL_PER_TOKEN": Bytes(Format("fp8")),
    "FP8_PB_WO": Bytes(Format("fp8", 128, 128)),
    "FP8_BLOCK_SCALES": Bytes(Format("fp8", 128, 128)),
    "MXFP8": Bytes(_MXFP8),
    "NVFP4": ModelOptFp4(NVFP4),
    "W4A16_NVFP4": ModelOptFp4(NVFP4),
}


class UnsupportedError(Exception):
    """A valid config, in a format that cannot be read. `instead` says what to take, if there is a near choice."""

    def __init__(self, format: str, instead: str | None = None) -> None:
        super().__init__(format)
        self.format, self.instead = format, instead


def fp8(config: QuantizationConfig) -> list[Rule]:
    if config.get("fmt") not in (None, "e4m3", "e4m3fn", "float8_e4m3fn"):
        raise UnsupportedError(f"fp8 {config['fmt']!r}")
    size = config.get("weight_block_size")
    return [*_not_converted(config), Rule.of(ALL, Bytes(Format("fp8", *_block(size)) if size else Format("fp8")))]


def mxfp4(config: QuantizationConfig) -> list[Rule]:
    return [*_not_converted(config), Rule.of([r".*\.experts\."], GptOssBlocks(MXFP4))]


def awq(config: QuantizationConfig) -> list[Rule]:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    bits = config.get("bits", config.get("w_bit", 4))
    if version != "gemm" or bits != 4 or config.get("backend") == "llm-awq":
        raise UnsupportedError(f"AWQ {version} with {bits} bits, from {config.get('backend') or 'autoawq'}")
    group = config.get("group_size", config.get("q_group_size", 128))
    # Its files hold zero points even if they are all alike.
    return [*_not_converted(config), Rule.of(ALL, Awq(_integers("AWQ", bits, group, symmetric=False)))]


def gptq(config: QuantizationConfig) -> list[Rule]:
    layout = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    if layout not in (None, "gptq", "gptq_v2") or config.get("pack_dtype", "int32") != "int32":
        raise UnsupportedError(f"GPTQ packed as {layout} in {config.get('pack_dtype', 'int32')}")

    def encoding(settings: QuantizationConfig) -> Encoding:
        format = _integers("GPTQ", settings["bits"], settings.get("group_size", 128), settings.get("sym", True))
        if settings.get("desc_act") and format.block_columns and not settings.get("static_groups"):
            raise UnsupportedError("GPTQ with activation order (desc_act)", INSTEAD_OF_ACTIVATION_ORDER)
        return Gptq(format, zeros_less_one=layout != "gptq_v2")

    rules = [] if config.get("lm_head") else [Rule.of(HEAD, None)]
    for key, settings in (config.get("dynamic") or {}).items():
        own = None if key.startswith("-:") else encoding({**config, **settings})
        rules.append(Rule.of([key.removeprefix("-:").removeprefix("+:")], own))
    listed = [name for group in config.get("modules_in_block_to_quantize") or () for name in _names(group)]
    return [*rules, Rule.of([*map(_path_parts, listed), *HEAD] if listed else ALL, encoding(config))]


def auto_round(config: QuantizationConfig) -> list[Rule]:
    packing = config.get("packing_format") or config.get("backend") or "auto_round:auto_gptq"

    def encoding(settings: QuantizationConfig) -> Encoding | None:
        if settings["bits"] >= 16:
            return None
        number = settings.get("data_type") or "int"
        if not number.startswith("int") or "llm_compressor" in packing or "gguf" in packing:
            raise UnsupportedError(f"AutoRound {number} packed as {packing}")
        bits, group = settings["bits"], settings.get("group_size", 128)
        if "awq" in packing and bits != 4:
            raise UnsupportedError(f"AutoRound with {bits} bits packed as {packing}")
        if "awq" in packing:
            return Awq(_integers("AutoRound", bits, group, symmetric=False))
        format = _integers("AutoRound", bits, group, settings.get("sym", True))
        return Gptq(format, zeros_less_one="gptq" in packing and "gptqmodel" not in packing)

    def pattern(key: str) -> str:
        return f".*(?:{key})" if re.search(r"[*+?\\\[(|^$]", key) else re.escape(key) + r"(\.|$)"

    own = {
        key: encoding({**config, **{name: value for name, value in settings.items() if value is not None}})
        for key, settings in (config.get("extra_config") or {}).items()
    }
    blocks = config.get("block_name_to_quantize") or ()
    blocks = [name.strip() for name in blocks.split(",")] if isinstance(blocks, str) else _names(blocks)
    rest = Rule.of(list(map(re.escape, blocks)) or ALL, encoding(config))
    return [*_grouped(own, pattern), Rule.of(HEAD, None), rest]


def modelopt(config: QuantizationConfig) -> list[Rule]:
    """As config.json has it, or hf_quant_config.json."""
    config = config.get("quantization") or config

    def encoding(settings: QuantizationConfig) -> Encoding | None:
        algorithm = settings["quant_algo"]
        if algorithm is None:
            return None
        found = _MODELOPT.get(algorithm.upper())
        if found is None:
            raise UnsupportedError(f"ModelOpt {algorithm}")
        if found.format == NVFP4 and settings.get("group_size") not in (None, 16):
            raise UnsupportedError(f"ModelOpt {algorithm} in groups of {settings['group_size']}")
        return found

    excluded = Rule.of(list(map(_path_parts, _names(config.get("exclude_modules") or config.get("ignore")))), None)
    if config["quant_algo"] != "MIXED_PRECISION":
        return [excluded, Rule.of(ALL, encoding(config))]
    own = {name: encoding(settings) for name, settings in config["quantized_layers"].items()}
    return [*_grouped(own, lambda name: re.escape(name) + r"(\.|$)"), excluded]


def compressed_tensors(config: QuantizationConfig) -> list[Rule]:
    """A module's own name comes before a pattern, and a pattern before a class of modules."""
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnsupportedError("compressed-tensors with sparsity")
    transforms = config["transform_config"]["config_groups"].values() if config.get("transform_config") else ()
    # Transforms of weights are in the stored weights already.
    if {use["location"] for transform in transforms for use in transform["apply"]} - {"weight_input", "weight_output"}:
        raise UnsupportedError("compressed-tensors with transforms of activations")
    groups = (config.get("config_groups") or {}) if config.get("kv_cache_scheme") else config["config_groups"]
    targets = {
        target: _compressed(group["weights"], group.get("format") or config.get("format"))
        for group in groups.values()
        if group.get("weights")
        for target in _names(group["targets"])
    }

    def pattern(target: str) -> str:
        return target[3:] if target.startswith("re:") else re.escape(target) + "$"

    rules = [Rule.of(list(map(pattern, _names(config.get("ignore")))), None)]
    rules += _grouped({name: own for name, own in targets.items() if not name.startswith("re:")}, pattern)
    rules += [Rule.of([pattern(name)], targets[name]) for name in sorted(targets) if name.startswith("re:")]
    return [*rules, Rule.of(_EMBEDDINGS, targets.get("Embedding")), Rule.of(ALL, targets.get("Linear"))]


def _compressed(weights: QuantizationConfig, packing: str | None) -> Encoding:
    number, bits = weights.get("type", "int").lower(), weights.get("num_bits", 8)
    symmetric, group = weights.get("symmetric", True), weights.get("group_size")
    strategy = weights.get("strategy") or ("channel" if group in (None, -1) else "group")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise UnsupportedError("compressed-tensors with activation order by group", INSTEAD_OF_ACTIVATION_ORDER)
    if packing in (None, "mixed-precision"):
        packing = {("int", 4): "pack-quantized", ("float", 4): "fp4"}.get((number, bits), "naive-quantized")
    symmetry = "symmetric" if symmetric else "asymmetric"
    refusal = UnsupportedError(f"compressed-tensors {packing} with {symmetry} {number}{bits} weights by {strategy}")

    columns: int | None
    if strategy in ("tensor", "channel"):
        rows, columns = 1, None
    elif strategy in ("group", "tensor_group"):
        if group is None:
            raise KeyError("group_size")
        rows, columns = _block((1, group))
    elif strategy == "block":
        rows, columns = _block(weights["block_structure"])
    else:
        raise refusal

    is_in_bytes = packing in ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
    match number, bits:
        case "int", _ if packing == "pack-quantized" and rows == 1:
            return PackedIntegers(_integers("compressed-tensors", bits, columns or -1, symmetric))
        case "int", 4 if is_in_bytes and symmetric and rows == 1:
            return UnpackedInt4(_integers("compressed-tensors", bits, columns or -1, symmetric))
        case "int", 8 if is_in_bytes:
            return Bytes(Format("int8", rows, columns, zero_points=not symmetric))
        case "float", 8 if is_in_bytes and symmetric:
            return Bytes(_MXFP8 if (rows, columns) == (1, 32) else Format("fp8", rows, columns))
        case "float", 4 if "fp4" in packing and symmetric and (rows, columns) in ((1, 16), (1, 32)):
            return PackedFp4(NVFP4 if columns == 16 else MXFP4)
    raise refusal


def _integers(method: str, bits: Any, group: Any, symmetric: Any) -> Format:
    """The format of integers that were packed for 16-bit activations. A group of -1 is a whole row."""
    if type(bits) is not int or type(group) is not int or (group < 1 and group != -1) or symmetric not in (True, False):
        raise ValueError(f"{bits!r} bits in groups of {group!r}, with symmetric {symmetric!r}")
    if bits not in (4, 8) or (group != -1 and group % 8):
        raise UnsupportedError(f"{method} with {bits} bits in groups of {group}")
    columns = None if group == -1 else group
    if bits == 4:
        return Format("int4", 1, columns, zero_points=not symmetric)
    return Format("int8", 1, columns, zero_points=not symmetric, weights_only=True)


def _block(size: Any) -> tuple[int, int]:
    rows, columns = map(int, size.split("x") if isinstance(size, str) else size)
    if min(rows, columns) < 1:
        raise ValueError(f"blocks of {rows} x {columns}")
    return rows, columns


def _not_converted(config: QuantizationConfig) -> list[Rule]:
    names = _names(config.get("modules_to_not_convert") or config.get("ignored_layers"))
    return [Rule.of([*HEAD, *map(_path_parts, names)], None)]


def _path_parts(name: str) -> str:
    """A name, perhaps with *, that stands for whole parts of a module's path, anywhere in it."""
    return r"(.*\.)?" + ".*".join(map(re.escape, name.strip(".").split("*"))) + r"(\.|$)"


def _names(listed: Any) -> list[str]:
    names = [listed] if isinstance(listed, str) else list(listed or ())
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{listed!r:.80} must be a list of names")
    return names


def _grouped(encodings: Mapping[str, Encoding | None], pattern: Callable[[str], str]) -> Iterable[Rule]:
    """One rule for each encoding, since a config may list thousands of modules."""
    names = defaultdict(list)
    for name, encoding in encodings.items():
        names[encoding].append(pattern(name))
    return [Rule.of(patterns, encoding) for encoding, patterns in names.items()]
