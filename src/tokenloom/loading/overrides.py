"""--hf-overrides: an override wins over the file, whichever of transformers' spellings each of them uses."""

from typing import Any

from tokenloom.core.errors import ConfigError

_ROPE_OBJECTS = ("rope_scaling", "rope_parameters")  # the older and the newer name
_ROPE_NUMBERS = ("rope_theta", "partial_rotary_factor")  # once beside that object, now in it
_NOT_OF_SCALING = (*_ROPE_NUMBERS, "mrope_section", "mrope_interleaved")
# transformers derives layer_types from these, unless the file already has it.
_DECIDE_LAYER_TYPES = {"use_sliding_window", "max_window_layers", "full_attention_interval", "sliding_window_pattern"}


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    kept = dict(config)
    if "dtype" in overrides or "torch_dtype" in overrides:
        kept = _without(kept, "dtype", "torch_dtype")
    if _DECIDE_LAYER_TYPES & overrides.keys():
        kept = _without(kept, "layer_types")
    layers, wanted = config.get("num_hidden_layers"), overrides.get("num_hidden_layers")
    if isinstance(layers, int) and isinstance(wanted, int):
        for name in ("layer_types", "mlp_layer_types"):
            if isinstance(kept.get(name), list) and len(kept[name]) == layers:
                kept[name] = kept[name][:wanted] if wanted <= layers else None
    if not overrides.keys() & {*_ROPE_OBJECTS, *_ROPE_NUMBERS}:
        return kept | overrides
    name = "rope_parameters" if config.get("rope_parameters") or overrides.get("rope_parameters") else "rope_scaling"
    return _without(kept | overrides, *_ROPE_OBJECTS) | {name: _rope(config, overrides) or None}


def _rope(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A new scaling replaces the file's, but leaves its base and its share of each head."""
    saved, given = (each.get("rope_scaling") or each.get("rope_parameters") or {} for each in (config, overrides))
    if not isinstance(given, dict) or not isinstance(saved, dict):
        raise ConfigError("rope_parameters and rope_scaling must be objects, in --hf-overrides as in config.json.")
    numbers = {name: overrides[name] for name in _ROPE_NUMBERS if overrides.get(name) is not None}
    if _is_by_layer_type(saved) or _is_by_layer_type(given):
        if numbers or not _is_by_layer_type(given):
            raise ConfigError(
                "This model has rope_parameters for each layer type. Give them so in --hf-overrides: "
                '{"rope_parameters": {"full_attention": {...}}}.'
            )
        by_type = saved if _is_by_layer_type(saved) else {}
        return by_type | {kind: _rescaled(by_type.get(kind) or {}, rope or {}) for kind, rope in given.items()}
    saved = {name: numbers.get(name, value) for name, value in saved.items()}  # transformers fills in the others
    return _rescaled(saved, given) if overrides.keys() & _ROPE_OBJECTS else saved


def _rescaled(saved: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    return {name: saved[name] for name in _NOT_OF_SCALING if name in saved} | scaling


def _is_by_layer_type(rope: dict[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _without(config: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in names}
