"""Makes this card's shipped table of tiles: what `tokenloom kernels tune` does, for several models at once.

python benchmarks/tune_tables.py SECONDS [MODEL:FORMAT ...]    see FORMATS
"""

import sys
from typing import Any

import torch

from tokenloom.bench.kernel_tune import Search, plan_searches, tune_into_table
from tokenloom.core.options import engine_options
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.kernels.tiles.table import SHIPPED, table_path
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model

FORMATS: dict[str, dict[str, Any]] = {
    "plain": {},
    "fp8": {"quantization": "fp8"},
    "int4": {"quantization": "int4"},
    "gptq": {"hf_overrides": {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}},
    "nvfp4": {"hf_overrides": {"quantization_config": {"quant_algo": "NVFP4", "ignore": ["lm_head"]}}},
    "block-fp8": {"hf_overrides": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}},
}
MODELS = [
    "Qwen3-8B:plain",
    "Qwen3-8B:fp8",
    "Qwen3-8B:block-fp8",
    "Qwen3-8B:int4",
    "Qwen3-8B:gptq",
    "Qwen3-8B:nvfp4",
    "Qwen/Qwen3.5-27B:block-fp8",
    "gpt-oss-20b:plain",
    "Qwen3-30B-A3B:plain",
    "Qwen3-30B-A3B:block-fp8",
    "Qwen3-30B-A3B:int4",
]


def searches_for(models: list[str], registry: Registry) -> list[Search]:
    for model in models:
        name, _, format = model.rpartition(":")
        options = engine_options(name, **FORMATS[format])
        MetaModel(describe_model(ConfigFiles(options, config_only=True)), options, "cuda", kernels=registry)
    # Attention's best tiles hardly differ between models, and are in its rules.
    shapes = [(op, case, chosen.used) for (op, case), chosen in registry.bound.items() if hasattr(case, "gemm_shape")]
    return plan_searches(shapes, registry)


def main(seconds: float, models: list[str]) -> None:
    device = torch.device("cuda", 0)
    registry = Registry(detect_platform(device))
    searches = searches_for(models, registry)
    plain = [model for model in models if model.endswith(":plain")]
    searches += searches_for(plain, Registry(registry.platform, batch_invariant=True))
    searches.sort(key=lambda search: search.case.tokens)  # if time runs out, the rules are best at many tokens
    results = tune_into_table(searches, device, seconds, table_path(SHIPPED, registry.platform.card))
    for tuned in results:
        before, now = (tuned.seconds.get(tile, 0) * 1e6 for tile in (tuned.search.tiles[0], tuned.best))
        print(f"{tuned.search.key}: {before:.1f} to {now:.1f} µs with {tuned.best}", *tuned.failures.items())
    print(f"Tuned {len(results)} of {len(searches)} shapes.")


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:] or MODELS)
