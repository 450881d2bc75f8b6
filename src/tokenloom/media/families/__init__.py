"""For each family's image processor: its settings, and the tokens that it makes of a picture of some size.

transformers' processors import torch and want the pixels, so a front end does this arithmetic itself.
"""

from tokenloom.media.families.base import ProcessorSettings
from tokenloom.media.families.gemma import Gemma3Settings, Gemma4Settings
from tokenloom.media.families.pixtral import PixtralSettings
from tokenloom.media.families.qwen import QwenSettings
from tokenloom.media.families.smolvlm import SmolVLMSettings

_QWEN = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp")

SETTINGS_BY_MODEL_TYPE: dict[str, type[ProcessorSettings]] = {
    **dict.fromkeys(_QWEN, QwenSettings),
    "gemma3": Gemma3Settings,
    "gemma4": Gemma4Settings,
    "gemma4_unified": Gemma4Settings,
    "mistral3": PixtralSettings,
    "idefics3": SmolVLMSettings,
    "smolvlm": SmolVLMSettings,
}
