import re
import socket

import pytest
import torch
import torch.distributed as dist

from tests.engine.drafters import save_case
from tests.gpu_oracle import assert_matches_in_16_bits, logprob_errors
from tests.oracle import assert_matches, generate, load, random_model, random_prompts, save_random_model
from tests.text.toy_model import write_toy_model
from tokenloom import LLM, SamplingParams, StructuredOutputsParams
from tokenloom.kernels.catalog import OPS
from tokenloom.kernels.op import Random
from tokenloom.kernels.ops.attention import AttentionCase
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.parallel.collectives import Communicator
from tokenloom.runner.cuda_graphs import CudaGraphs

pytestmark = pytest.mark.gpu

SMALL_POOL = {"num_gpu_blocks_override": 64, "max_num_batched_tokens": 128}
WIDE = {"vocab_size": 4099, "max_position_embeddings": 2048, "num_attention_heads": 32, "num_key_value_heads": 8}
REAL_WIDTHS = {
    "qwen3": WIDE | {"hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128},
    "llama": WIDE | {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "qwen2": WIDE
    | {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
    | {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1},
}
DRAFTING_OR_NOT = pytest.mark.parametrize(
    "drafts", [None, {"method": "ngram", "adaptive": False}], ids=["plain", "drafting"]
)


@pytest.mark.parametrize(("family", "dtype"), [("qwen3", "bfloat16"), ("llama", "bfloat16"), ("qwen2", "float16")])
def test_a_whole_model_matches_in_16_bits(tmp_path, family, dtype):
    model = random_model(family, device="cuda", **REAL_WIDTHS[family])
    assert_matches_in_16_bits(model, tmp_path, getattr(torch, dtype))


def test_short_turns_on_a_long_context_match(tmp_path):
    model = save_random_model(tmp_path, "llama", max_position_embeddings=4096)
    [prompt] = random_prompts(3300)
    with load(tmp_path, device="cuda", num_gpu_blocks_override=256, max_num_seqs=2) as llm:
        for length in (3000, 3005, 3300):
            [result] = generate(llm, [prompt[:length]])
            assert_matches(model, [result])
    assert result.num_cached_tokens == 2992


def test_float32_matches_closely_under_graphs_and_preemption(tmp_path):
    model = save_random_model(tmp_path, "granite", residual_multiplier=0.3, attention_bias=True, mlp_bias=True)
    with load(tmp_path, device="cuda", num_gpu_blocks_override=12, max_num_batched_tokens=33) as llm:
        assert_matches(model, generate(llm, random_prompts(5, 70, 9, 30, 2), max_tokens=60))
        assert llm.session.engine.stats.preemptions > 0


@pytest.mark.parametrize("name", ["ngram, windows", "eagle3, qwen3", "mtp, deepseek", "mtp, qwen3.5"])
def test_drafts_are_verified_under_graphs(tmp_path, name):
    target, _, config = save_case(tmp_path, name)
    config |= {"adaptive": False, "num_speculative_tokens": 3}
    prompts, accepted = random_prompts(23, 1, 40, vocab_size=6), []
    for device in ("cpu", "cuda"):
        with load(tmp_path, device=device, speculative_config=config, max_num_seqs=4, **SMALL_POOL) as llm:
            assert_matches(target, generate(llm, prompts, max_tokens=60, min_tokens=1), 3e-4)
            assert llm.session.engine.engine.runner.decode_steps.has_graphs == (device == "cuda")
            accepted.append(llm.session.engine.stats.accepted_tokens)
    assert accepted[0] == accepted[1] > 0


def test_steps_with_drafts_match_in_16_bits(tmp_path):
    model = random_model("qwen3", device="cuda", **REAL_WIDTHS["qwen3"])
    drafts = {"method": "ngram", "adaptive": False}
    assert_matches_in_16_bits(model, tmp_path, speculative_config=drafts, max_num_seqs=16)


def test_fp8_by_cublas_is_as_close_to_float32_as_by_our_tiles(tmp_path):
    model = save_random_model(tmp_path, "llama", device="cuda", **REAL_WIDTHS["llama"])
    settings = {"device": "cuda", "dtype": "bfloat16", "quantization": "fp8", "num_gpu_blocks_override": 64}
    errors = []
    for kernels in ({}, {"scaled_linear": "triton"}):
        with load(tmp_path, kernels=kernels, max_num_seqs=1, max_num_batched_tokens=1024, **settings) as llm:
            results = generate(llm, random_prompts(101, 701, vocab_size=4099), prompt_logprobs=3)
        errors.append(logprob_errors(results, model, model)[0])
    assert errors[0] <= 1.2 * errors[1]


@DRAFTING_OR_NOT
def test_grammars_hold_under_graphs_and_leave_their_neighbours_alone(tmp_path, drafts):
    pattern = r"(the weather [a-c] ){12}done"
    free = SamplingParams(temperature=1, seed=1, max_tokens=100, ignore_eos=True)
    bound = SamplingParams(temperature=1, max_tokens=200, structured_outputs=StructuredOutputsParams(regex=pattern))
    settings = {"load_format": "dummy", "dtype": "float32", "max_num_seqs": 4, "speculative_config": drafts}
    with LLM(write_toy_model(tmp_path), **settings, **SMALL_POOL) as llm:
        [alone] = llm.generate("the weather a ", free)
        beside, *results = llm.generate(["the weather a "] * 3, [free, bound, bound])
    assert all(re.fullmatch(pattern, result.outputs[0].text) for result in results)
    assert beside.outputs[0].token_ids == alone.outputs[0].token_ids


@DRAFTING_OR_NOT
def test_nothing_compiles_while_serving(tmp_path, drafts):
    import triton

    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "max_position_embeddings": 2048}
    save_random_model(tmp_path, "qwen3", vocab_size=1000, **sizes)
    compiled = []
    with (
        load(tmp_path, device="cuda", dtype="bfloat16", num_gpu_blocks_override=4096, speculative_config=drafts) as llm,
        triton.knobs.runtime.scope(),
    ):
        triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
        for requests in (1, 2, 3, 16, 17, 33, 200):
            prompts = random_prompts(*[1 + (requests + 7 * row) % 200 for row in range(requests)], seed=requests)
            generate(llm, prompts, temperature=0.8, top_p=0.9, top_k=requests % 5, frequency_penalty=requests % 2)
            generate(llm, prompts, prompt_logprobs=1, max_tokens=2)
        [long] = random_prompts(2000)
        for length in (1500, 1507, 1700, 2000):
            generate(llm, [long[:length]])
    assert compiled == []


@pytest.mark.parametrize("name", ["rotate_and_cache", "prefill_attention", "decode_attention"])
def test_a_cache_offset_past_two_to_the_31_works_as_a_low_one(name):
    device, op = torch.device("cuda"), OPS[name]
    case = AttentionCase(tokens=2, requests=2, past=300, heads=32, kv_heads=8, head_size=128)
    kernel = Registry(detect_platform(device)).choose(op, case).kernel
    low, high = (op.inputs(case, Random(device)) for _ in range(2))
    skipped = 2**31 // low["cache"][0].numel() + 16
    high["cache"] = torch.cat([low["cache"].new_full((skipped, 2, 8, 128), torch.nan), low["cache"]])
    high["metadata"].block_table += skipped // 16
    assert torch.equal(kernel.function(**low), kernel.function(**high))
    torch.testing.assert_close(high["cache"][skipped:], low["cache"], rtol=0, atol=0, equal_nan=True)


@pytest.mark.opt_in  # it takes the whole card
def test_prompt_logprobs_of_the_longest_prompt_fit_in_memory():
    with LLM("Qwen3-8B", load_format="dummy") as llm:
        [prompt] = random_prompts(llm.session.engine.info.max_model_len - 1, vocab_size=150_000)
        [result] = llm.generate([{"prompt_token_ids": prompt}], SamplingParams(max_tokens=1, prompt_logprobs=20))
    assert len(result.prompt_logprobs) == len(prompt) == 40959
    assert all(
        -100 < entry[token].logprob < 0 for token, entry in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
    )


@pytest.mark.parametrize(
    "layout", [{"tensor_parallel_size": 2}, {"data_parallel_size": 2, "dense_tp_size": 2}], ids=str
)
def test_two_ranks_that_share_the_card_match_one(tmp_path, layout):
    model = save_random_model(tmp_path, "llama")
    with load(tmp_path, device="cuda:0", num_gpu_blocks_override=64, max_num_seqs=4, **layout) as llm:
        assert_matches(model, generate(llm, random_prompts(5, 40, 9), prompt_logprobs=1))


def test_nccl_collectives_replay_in_a_cuda_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", socket.if_indextoname(1))
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    group, x = Communicator(dist.group.WORLD), torch.zeros(4, 8, device="cuda")

    def collectives():
        gathered = group.all_gather(group.reduce_scatter(group.all_reduce(x * 2)) + 1)
        return group.all_gather_columns(gathered, [8])

    replay = CudaGraphs().capture(collectives)
    for _ in range(3):
        x.normal_()
        assert torch.equal(replay(), x * 2 + 1)
    del replay
    dist.destroy_process_group()
