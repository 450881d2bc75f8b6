"""The registry of model families: which function builds which architecture."""

import importlib.metadata
import pkgutil

from tokenloom.loading.description import Family

PLUGIN_GROUP = "tokenloom.models"  # an entry point is named for its architecture, and points at a Family

_BUILT_IN = {
    "LlamaForCausalLM": "llama:llama",
    "MistralForCausalLM": "llama:mistral",
    "MinistralForCausalLM": "llama:mistral",
    "Qwen2ForCausalLM": "llama:qwen2",
    "Qwen3ForCausalLM": "llama:qwen3",
    "GraniteForCausalLM": "llama:granite",
    "Ministral3ForCausalLM": "llama:mistral",
    "Mistral3ForConditionalGeneration": "llama:mistral",
    "Qwen2_5_VLForConditionalGeneration": "llama:qwen2",
    "Qwen3VLForConditionalGeneration": "llama:qwen3",
    "Idefics3ForConditionalGeneration": "llama:smolvlm",
    "SmolVLMForConditionalGeneration": "llama:smolvlm",
    "SmolLM3ForCausalLM": "llama:smollm3",
    "Phi3ForCausalLM": "phi3:phi3",
    "Olmo2ForCausalLM": "olmo2:olmo2",
    "Olmo3ForCausalLM": "olmo2:olmo2",
    "Gemma3ForCausalLM": "gemma3:gemma3",
    "Gemma3ForConditionalGeneration": "gemma3:gemma3",
    "Gemma4ForCausalLM": "gemma4:gemma4",
    "Gemma4ForConditionalGeneration": "gemma4:gemma4",
    "Gemma4UnifiedForCausalLM": "gemma4:gemma4",
    "Gemma4UnifiedForConditionalGeneration": "gemma4:gemma4",
    "NemotronHForCausalLM": "nemotron_h:NemotronH",
    "MuseGlimmerForConditionalGeneration": "muse_glimmer:muse_glimmer",
    "MiniMaxM2ForCausalLM": "minimax_m2:minimax_m2",
    "LagunaForCausalLM": "laguna:laguna",
    "GraniteMoeHybridForCausalLM": "granite_hybrid:granite_hybrid",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_moe:qwen3_moe",
    "Qwen3MoeForCausalLM": "qwen3_moe:qwen3_moe",
    "MixtralForCausalLM": "mixtral:mixtral",
    "GraniteMoeForCausalLM": "granite_moe:granite_moe",
    "Glm4MoeForCausalLM": "glm4_moe:glm4_moe",
    "GptOssForCausalLM": "gpt_oss:gpt_oss",
    "DeepseekV3ForCausalLM": "deepseek_v3:deepseek_v3",
    "KimiK25ForConditionalGeneration": "deepseek_v3:deepseek_v3",
    "Kimi_K25ForConditionalGeneration": "deepseek_v3:deepseek_v3",
    "Glm4MoeLiteForCausalLM": "deepseek_v3:deepseek_v3",
    "DeepseekV32ForCausalLM": "deepseek_v32:deepseek_v32",
    "GlmMoeDsaForCausalLM": "deepseek_v32:deepseek_v32",
    "Qwen4ForCausalLM": "qwen4:Qwen4",
    "Qwen4ForConditionalGeneration": "qwen4:Qwen4",
    "Qwen4MoeForCausalLM": "qwen4:Qwen4",
    "Qwen4MoeForConditionalGeneration": "qwen4:Qwen4",
    "Qwen4ExpForCausalLM": "qwen4:Qwen4",
    "Qwen4ExpForConditionalGeneration": "qwen4:Qwen4",
    "Qwen3NextForCausalLM": "qwen3_5:qwen3_5",
    "Qwen3_5ForCausalLM": "qwen3_5:qwen3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5:qwen3_5",
    "Qwen3_5ForConditionalGeneration": "qwen3_5:qwen3_5",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5:qwen3_5",
}


def plugin_family(architecture: str) -> Family | None:
    """The family that another package registers for the architecture. It comes before a built-in one."""
    plugins = importlib.metadata.entry_points(group=PLUGIN_GROUP)
    return plugins[architecture].load() if architecture in plugins.names else None


def built_in_family(architecture: str) -> Family | None:
    name = _BUILT_IN.get(architecture)
    return None if name is None else pkgutil.resolve_name(f"tokenloom.models.{name}")
