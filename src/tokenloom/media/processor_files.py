"""Reads a checkpoint's image processor from its JSON files."""

from pathlib import Path
from typing import Any

import msgspec

from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.core.pictures import PictureInfo
from tokenloom.loading import hub
from tokenloom.media.families import SETTINGS_BY_MODEL_TYPE


def read_picture_info(folder: Path, config: dict[str, Any], options: EngineOptions) -> PictureInfo:
    """`config` is the whole config.json. A ModelError has a clause that says why the checkpoint takes no pictures."""
    model_type = config.get("model_type")
    if not isinstance(config.get("vision_config"), dict):
        raise ModelError("this model reads only text")
    if model_type not in SETTINGS_BY_MODEL_TYPE:
        raise ModelError(f"the vision tower of {model_type} models is not supported")
    kind = SETTINGS_BY_MODEL_TYPE[model_type]
    found = kind.respelled({name: value for name, value in _saved_settings(folder).items() if value is not None}, {})
    for name, paths in kind.of_config.items():
        for path in paths:
            section, _, key = path.rpartition(".")
            if (value := (config[section] if section else config).get(key)) is not None:
                found[name] = value
    try:
        settings = msgspec.convert(found, kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"the settings of its image processor are not valid ({error})") from None
    try:
        settings = settings.adjusted(options.mm_processor_kwargs or {})
    except ValueError as error:
        raise ConfigError(f"Bad --mm-processor-kwargs: {error}.") from None
    text = config.get("text_config") or config
    is_in_vocabulary = settings.image_token_id < text.get("vocab_size", settings.image_token_id + 1)
    return PictureInfo(
        model_type=model_type,
        settings=msgspec.to_builtins(settings),
        token_id=settings.image_token_id if is_in_vocabulary else 0,
        max_tokens=max(settings.max_tokens, settings.usual_max_tokens),
        is_bidirectional=model_type == "gemma3" or text.get("use_bidirectional_attention") == "vision",
    )


def _saved_settings(folder: Path) -> dict[str, Any]:
    """transformers now saves the image processor inside the processor's file. Earlier it had one of its own."""
    whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    processor = hub.read_json(whole) if whole.exists() else {}
    if isinstance(processor.get("image_processor"), dict):
        return processor["image_processor"] | processor
    if not own.exists():
        raise ModelError(f"the checkpoint has no {own.name}")
    return hub.read_json(own) | processor
