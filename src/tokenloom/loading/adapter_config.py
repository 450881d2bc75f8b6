"""Finds a PEFT adapter's files, and reads its adapter_config.json. It needs no torch."""

import logging
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tokenloom.core.errors import ModelError
from tokenloom.loading import hub

logger = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ["adapter_model.safetensors", "adapter_model.bin"]

_REFUSED = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on B",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow's routing",
    "kasa_config": "KaSA",
    "layer_replication": "repeated layers",
    "trainable_token_indices": "trained embeddings",
}
# These matter only to training, or else the saved tensors show what they did.
_WITHOUT_EFFECT = """task_type auto_mapping base_model_name_or_path revision inference_mode target_modules
    exclude_modules lora_dropout fan_in_fan_out layers_to_transform layers_pattern megatron_config megatron_core
    loftq_config eva_config corda_config astra_config lora_ga_config velora_config monteclora_config qalora_group_size
    ensure_weight_tying runtime_config enable_lora merge_weights modules_to_tie target_modules_to_tie"""
# The other initialisations rewrite the base model's weights.
_PLAIN_INITIALISATIONS = ("gaussian", "eva", "orthogonal", "mica", "nora")

Rank = Annotated[int, msgspec.Meta(ge=1)]


class AdapterConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What decides an adapter's result, under PEFT's names and with its defaults."""

    peft_type: str
    peft_version: str = "0"
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    init_lora_weights: bool | str = True
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    bias: str = "none"

    def rank_of(self, module: str) -> int:
        return _matched(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _matched(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d{1,9}", self.peft_version)[:3]))


def _matched(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """As in PEFT, the first pattern that matches the end of the module's name counts."""
    return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)


def locate_adapter(path: str) -> Path:
    """The adapter's file of weights, which lies beside its config. Both are downloaded if need be."""
    if Path(path).expanduser().is_file():
        raise ModelError(f"{path} is a file. Name the folder that holds {CONFIG_FILE}.")
    folder = hub.locate(path)
    if not (folder / CONFIG_FILE).exists():
        nested = min(folder.glob(f"*/{CONFIG_FILE}"), default=None)
        remedy = "It must be a LoRA adapter that PEFT saved." if nested is None else f"Name {nested.parent} instead."
        raise ModelError(f"{path} has no {CONFIG_FILE}. {remedy}")
    return hub.first_file(path, None, WEIGHT_FILES).absolute()


def read_adapter_config(folder: Path, warn: bool) -> AdapterConfig:
    given = {name: value for name, value in hub.read_json(folder / CONFIG_FILE).items() if value is not None}
    if str(given.get("peft_type")).upper() != "LORA":
        raise ModelError(f"its peft_type is {given.get('peft_type')}, and only LORA is supported.")
    try:
        config = msgspec.convert(given, AdapterConfig, strict=False)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            re.compile(rf"(.*\.)?({pattern})$")
    except (msgspec.ValidationError, re.error, OverflowError) as error:
        is_pattern = not isinstance(error, msgspec.ValidationError)
        cause = f"the pattern {pattern!r} is not a regular expression" if is_pattern else error
        raise ModelError(f"its {CONFIG_FILE} is not valid: {cause}.") from None
    for name, feature in _REFUSED.items():
        if given.get(name):
            raise ModelError(f"it sets {name} ({feature}), which is not supported. Merge it into the model instead.")
    if isinstance(start := config.init_lora_weights, str) and start.lower() not in _PLAIN_INITIALISATIONS:
        raise ModelError(
            f"its init_lora_weights, {start}, rewrites the base model's weights. Save it as a plain LoRA adapter, with "
            "PEFT's path_initial_model_for_weight_conversion."
        )
    known = {*AdapterConfig.__struct_fields__, *_REFUSED, *_WITHOUT_EFFECT.split()}
    if warn and (unknown := [name for name, value in given.items() if value and name not in known]):
        logger.warning("%s has settings that nothing reads: %.300s.", folder / CONFIG_FILE, ", ".join(unknown))
    return config
