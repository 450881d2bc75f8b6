"""How many pictures a prompt may hold."""

from typing import Any

from tokenloom.core.errors import ConfigError
from tokenloom.core.options import EngineOptions

_DEFAULT_COUNT = 999  # as in vLLM
_SIZE_HINTS = {"width", "height", "num_frames", "length"}  # for vLLM's memory profile; they never limit a request


def max_pictures(options: EngineOptions) -> int:
    """Reads --limit-mm-per-prompt, whose values are counts, or objects such as {"count": 4, "width": 512}."""
    counts = {name: _count(name, limit) for name, limit in (options.limit_mm_per_prompt or {}).items()}
    return 0 if options.language_model_only else counts.get("image", _DEFAULT_COUNT)


def _count(modality: str, limit: Any) -> int:
    if modality not in ("image", "video", "audio", "vision_chunk"):
        raise ConfigError(f"--limit-mm-per-prompt takes image, video and audio, not {modality}.")
    count = limit
    if isinstance(limit, dict) and limit.keys() <= {"count", *_SIZE_HINTS}:
        count = limit.get("count", _DEFAULT_COUNT)
    if type(count) is not int or count < 0:
        raise ConfigError(f'--limit-mm-per-prompt needs a count for {modality}, as in {{"image": 8}}, not {limit!r}.')
    return count
