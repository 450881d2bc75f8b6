"""In bf16, the error against float32 is at most twice that of transformers' own bf16, as in tests/gpu_oracle.py."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests.vision.checkpoints import FAMILIES, Reference, noise, scored_positions
from tests.vision.engines import encoder_of, engine_of, generate, mixed_prompts, start
from tokenloom.media.files import from_image
from tokenloom.media.processor_pixels import Preprocessor

# Every token takes every expert: a choice that rounding flips would swamp the errors that are compared.
TEXT = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 2}
TEXT |= {"head_dim": 256, "max_position_embeddings": 8192}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
QWEN_STATES = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
QWEN_STATES |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
# By family: its text model, its tower and its image processor.
REAL_WIDTHS = {
    "qwen3_5": (
        QWEN_STATES | {"rope_parameters": QWEN_ROPE},
        {"num_heads": 16, "out_hidden_size": 2048, "num_position_embeddings": 2304},
        {"size": {"shortest_edge": 2**16, "longest_edge": 2**22}},
    ),
    "gemma4_moe": (
        {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "global_head_dim": 512, "sliding_window": 256}
        | {"num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 704},
        {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}
        | {"pooling_kernel_size": 3, "position_embedding_size": 10240},
        {"pooling_kernel_size": 3, "max_soft_tokens": 280},
    ),
}


def at_real_widths(name):
    family, (text, vision, pixels) = FAMILIES[name], REAL_WIDTHS[name]
    pixels_class, usual = family.image_processor
    return replace(
        family,
        text=family.text | TEXT | text,
        vision=family.vision | TOWER | vision,
        image_processor=(pixels_class, usual | {"patch_size": 16} | pixels),
    )


def saved_in_bf16(folder, family, device):
    """The reference, in float32 with the rounded weights, and transformers' model in bf16."""
    reference = Reference.saved(folder, family)
    reference.model.bfloat16().save_pretrained(folder)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    exact, peer = (load(folder, dtype=dtype).to(device) for dtype in (torch.float32, torch.bfloat16))
    return replace(reference, model=exact), peer


def assert_as_close_as_transformers(reference, peer, prompts, results):
    ours, theirs = [], []
    for prompt, result in zip(prompts, results, strict=True):
        inputs, reply = reference.inputs(prompt), result.outputs[0].token_ids
        exact, rounded = reference.logprobs(inputs, reply), reference.logprobs(inputs, reply, peer)
        for position, entry in scored_positions(result):
            ours += [got.logprob - exact[position, token_id].item() for token_id, got in entry.items()]
            theirs += (rounded - exact)[position, list(entry)].tolist()
    assert torch.tensor(ours).norm() <= 2 * torch.tensor(theirs).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("family", REAL_WIDTHS)
def test_a_family_matches_in_bf16_under_graphs(tmp_path, family):
    reference, peer = saved_in_bf16(tmp_path, at_real_widths(family), "cuda")
    wide, tall = noise(1280, 720, 1), noise(300, 500, 2)
    first = [reference.prompt("See {} and {}, then say all.", wide, tall)]
    crowd = [reference.prompt("Only text. " * row) for row in range(1, 4)]
    crowd += [reference.prompt(f"{row}: {{}} Which?", tall) for row in range(5)]
    later = [reference.prompt("See {} and {}, then say all. And more.", wide, tall)]
    limits = {"num_gpu_blocks_override": 4096, "max_num_batched_tokens": 512, "max_num_seqs": 16}
    with start(reference, device="cuda", dtype="bfloat16", block_size=16, **limits) as llm:
        assert engine_of(llm).runner.decode_steps.has_graphs
        for prompts, scored in ((first, 1), (crowd, None), (later, None)):
            results = generate(llm, prompts, max_tokens=24, logprobs=20, prompt_logprobs=scored)
            assert_as_close_as_transformers(reference, peer, prompts, results)
        assert results[0].num_cached_tokens > 0
        assert encoder_of(llm).encoded == 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", REAL_WIDTHS)
def test_the_largest_picture_is_encoded_within_the_planned_memory(tmp_path, family):
    reference = Reference.saved(tmp_path, at_real_widths(family))
    with start(reference, device="cuda", dtype="bfloat16", block_size=16, num_gpu_blocks_override=2048) as llm:
        info, tower = llm.session.engine.info.pictures, encoder_of(llm).tower
        largest = {"max_soft_tokens": 1120} if family == "gemma4_moe" else {}
        inputs = Preprocessor(info, torch.bfloat16)(from_image(noise(2048, 2048)).data, largest)
        torch.cuda.reset_peak_memory_stats()
        before, tokens = torch.cuda.memory_allocated(), len(tower.encode(inputs))
        assert 0.9 * info.max_tokens < tokens <= info.max_tokens
        assert torch.cuda.max_memory_allocated() - before <= tower.working_bytes(info.max_tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen4", "gemma3", "mistral3", "idefics3"])
def test_float32_matches_closely_under_graphs(tmp_path, monkeypatch, family):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for the towers' convolutions
    reference = Reference.saved(tmp_path, family)
    limits = {"num_gpu_blocks_override": 256, "max_num_batched_tokens": 33, "max_num_seqs": 4}
    with start(reference, device="cuda", block_size=16, **limits) as llm:
        prompts = mixed_prompts(reference)
        reference.assert_matches(prompts, generate(llm, prompts, max_tokens=20), 5e-4)


@pytest.mark.opt_in
@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl", "gemma3", "gemma4_small", "mistral3", "idefics3"])
def test_a_family_matches_in_bf16_on_a_cpu(tmp_path, family):
    reference, peer = saved_in_bf16(tmp_path, family, "cpu")
    with start(reference, dtype="bfloat16") as llm:
        prompts = mixed_prompts(reference)
        assert_as_close_as_transformers(reference, peer, prompts, generate(llm, prompts, prompt_logprobs=5))
