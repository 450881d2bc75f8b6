"""Tries each of transformers' causal language models on a tiny random checkpoint.

`python -m tests.models.all_architectures [MODEL_TYPE...]` prints the outcomes; with no names, it also rewrites
docs/architectures.md.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_LMS

from tests.oracle import assert_matches, generate, load, random_prompts, randomize
from tokenloom.core.errors import ModelError
from tokenloom.models.families import built_in_family

PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
LAYERS = 4
SIZES = {
    131: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim",
    96: "intermediate_size ffn_dim n_inner decoder_ffn_dim ffn_hidden_size intermediate_size_mlp dff",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size",
    4: "num_attention_heads n_head decoder_attention_heads attention_heads n_heads num_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim",
    16: "head_dim kv_channels q_lora_rank kv_lora_rank qk_nope_head_dim v_head_dim hidden_size_per_layer_input",
    1: "n_group topk_group first_k_dense_replace",
    256: "max_position_embeddings n_positions max_target_positions",
    # Contexts reach well past these.
    9: "sliding_window window_size attention_chunk_size index_topk",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= dict.fromkeys(["num_hidden_layers", "n_layer", "decoder_layers", "num_layers", "n_layers"], LAYERS)
# What the general rule leaves inconsistent.
SETTINGS = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"rotary_dim": 8} for name in ("codegen", "gptj")},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 500.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8}
    | {"layer_types": ["mamba", "attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_hidden_layers": 8, "zero_expert_num": 2},
    **{name: {"layer_types": ["conv", "full_attention"] * 2} for name in ("lfm2", "lfm2_moe")},
    "xmod": {"default_language": "en_XX"},
}


class Outcome(NamedTuple):
    kind: str  # "built in", "generic", "refused", "untried" or "wrong"
    reason: str = ""


def tiny_config(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    config = config.get_text_config() if "text_config" in config.sub_configs else config
    settings = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in settings.items():
        if name in SMALL and (isinstance(value, int) or (value is None and SMALL[name] not in (9, 16))):
            settings[name] = SMALL[name]
        elif isinstance(value, list) and len(value) == layers and len(value) > LAYERS:
            kinds = list(dict.fromkeys(map(str, value)))
            settings[name] = [*value[: LAYERS - 1], next(item for item in value if str(item) == kinds[-1])]
        elif name.endswith("_token_id") and value is not None:
            settings[name] = 130
        elif name == "per_layer_config" and value:
            settings[name] = {LAYERS - 1: {key: 2 * SMALL.get(key, 1) for key in next(iter(value.values()))}}
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": 4}
        settings = {name: value for name, value in settings.items() if name not in ("head_dim", "qk_head_dim")}
    settings |= {name: True for name in ("is_decoder",) if name in settings}
    return type(config).from_dict(settings | SETTINGS.get(model_type, {}))


def tiny_model(model_type):
    config = tiny_config(model_type)
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < 50e6, "it is not tiny"
    model = randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    with torch.no_grad():
        assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
    return model


def try_architecture(model_type, folder):
    try:
        model = tiny_model(model_type)
        model.save_pretrained(folder)
    except Exception as error:
        return refusal_by_config(model_type, folder, error)
    try:
        llm = load(folder, block_size=4, max_num_batched_tokens=17, num_gpu_blocks_override=400)
    except ModelError as error:
        return Outcome("refused", _reason(error) or str(error))
    except Exception as error:
        return Outcome("wrong", repr(error))
    with llm:
        prompts = random_prompts(23, 1, 60, 9)
        try:
            results = generate(llm, prompts, prompt_logprobs=1, ignore_eos=True)
            results += generate(llm, [[*prompts[2], 5, 6]], ignore_eos=True)
            assert results[-1].num_cached_tokens > 0
            assert_matches(model, results, 3e-4)
        except Exception as error:
            return Outcome("wrong", repr(error))
    if type(model).__name__ != CAUSAL_LMS[model_type]:
        return Outcome("untried", f"only its text model, {type(model).__name__}, was tried")
    return Outcome("generic" if built_in_family(type(model).__name__) is None else "built in")


def refusal_by_config(model_type, folder, problem):
    """Where the rule above makes no tiny checkpoint, the default config must be refused before any weights are read."""
    try:
        transformers.AutoConfig.for_model(model_type, architectures=[CAUSAL_LMS[model_type]]).save_pretrained(folder)
        load(folder)
    except Exception as error:
        if isinstance(error, ModelError) and "fail here" not in str(error) and (reason := _reason(error)):
            return Outcome("refused", reason)
    return Outcome("untried", repr(problem))


def _reason(error):
    return str(error).partition("is not supported: ")[2]


def walk(model_types=CAUSAL_LMS):
    """Each class's outcome."""
    by_class = {}
    for model_type in model_types:
        name = CAUSAL_LMS[model_type]
        if name not in by_class or name.lower().startswith(model_type.replace("_", "")):  # its own, not an alias
            by_class[name] = model_type
    for name, model_type in by_class.items():
        with tempfile.TemporaryDirectory() as folder:
            yield name, try_architecture(model_type, folder)


def page_of(outcomes):
    names = defaultdict(list)
    for name, (kind, reason) in sorted(outcomes.items()):
        short = "its transformers modules cannot be run token by token" if "fail here" in reason else reason
        names[kind, short.partition(". ")[0].rstrip(".") if kind == "refused" else ""].append(name)

    def listed(*key):
        return ", ".join(name.removesuffix("ForCausalLM") for name in names[key])

    refusals = [
        f"| {why[0].upper()}{why[1:]} | {listed(kind, why)} |" for kind, why in sorted(names) if kind == "refused"
    ]
    lines = [
        "# Architectures\n",
        f"Every causal language model of transformers {transformers.__version__}, tried on a tiny random checkpoint in",
        "float32: in a batch, chunked and from the prefix cache.",
        "`python -m tests.models.all_architectures` writes this page.",
        f"\n## Built in\n\nThese {len(names['built in', ''])} match transformers: {listed('built in', '')}.",
        f"\n## On the generic path\n\nThese {len(names['generic', ''])} match transformers: {listed('generic', '')}.",
        "\n## Refused\n\n| Because | Architectures |\n|---|---|",
        *refusals,
    ]
    if names["untried", ""]:
        lines.append(f"\n## Not tried\n\nThere is no tiny checkpoint of the whole of {listed('untried', '')}.")
        lines.append("Those of them that [models.md](models.md) lists are built in, and have tests of their own.")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = {}
    for name, found[name] in walk(sys.argv[1:] or CAUSAL_LMS):
        print(name, *found[name], sep=" | ", flush=True)
    if not sys.argv[1:]:
        PAGE.write_text(page_of(found))
