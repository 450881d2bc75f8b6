"""Adapters match PEFT, whatever runs beside them and wherever their prefix comes from."""

import pytest
import torch

from tests.lora.adapters import assert_each_matches
from tests.oracle import load, random_prompts
from tokenloom.kernels.gpu.lora import lora as triton_lora
from tokenloom.kernels.op import Random
from tokenloom.kernels.ops.lora import LORA, LoraCase


@pytest.mark.parametrize("max_loras", [1, 4])
def test_mixed_adapters_match_peft_in_one_batch_with_the_base_model(llama, max_loras):
    with load(llama.folder, enable_lora=True, max_loras=max_loras) as llm:
        prompts = random_prompts(23, 1, 40, 9, 5, 3, 17, 2, 11, 30)
        assert_each_matches(llm, prompts, llama.tuned * 2, prompt_logprobs=2)


def test_chunked_and_preempted_requests_keep_their_adapters(llama):
    limits = {"block_size": 4, "max_num_batched_tokens": 7, "num_gpu_blocks_override": 16, "max_loras": 3}
    with load(llama.folder, enable_lora=True, **limits) as llm:
        assert_each_matches(llm, random_prompts(23, 1, 40, 9, 12), llama.tuned, prompt_logprobs=1)
        assert_each_matches(llm, random_prompts(5, 19, 2, 11, 8, seed=2), llama.tuned)
        assert_each_matches(llm, random_prompts(*[3] * 10, seed=1), llama.tuned * 2, max_tokens=24)
        assert llm.session.engine.stats.preemptions > 0


def test_an_adapter_is_part_of_the_prefixs_key(llama):
    prompts = random_prompts(21)
    with load(llama.folder, enable_lora=True, max_loras=1, block_size=4) as llm:
        for cached in (0, 20):  # the second time, each has lost its slot meanwhile
            for own in llama.tuned:
                [result] = assert_each_matches(llm, prompts, [own])
                assert result.num_cached_tokens == cached


def test_the_triton_kernels_serve_a_mixed_batch(llama):
    with load(llama.folder, enable_lora=True, max_loras=2, kernels={"lora": "triton"}) as llm:
        assert_each_matches(llm, random_prompts(3, 4, 2), [llama.tuned[at] for at in (1, 0, 3)], max_tokens=1)


def test_an_engine_without_enable_lora_holds_and_binds_nothing_of_it(llama):
    for enable_lora in (False, True):
        with load(llama.folder, enable_lora=enable_lora) as llm:
            runner = llm.session.engine.engine.runner
            bound = {op for op, _ in runner.model.lm_head._site.kernels.bound}
            assert (LORA in bound) == bool(runner.adapters.device_tensors) == enable_lora


@pytest.mark.parametrize("gated", [False, True])
def test_a_row_has_the_same_bits_in_any_batch_of_the_triton_kernels(gated):
    """A few tokens and many take different ways through the shrink, whose columns here make several runs."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    case = LoraCase(tokens=130, adapters=2, rank=16, parts=(32, 32), columns=300, gated=gated, dtype=dtype)
    inputs = LORA.inputs(case, Random(device))

    def run(rows):
        return triton_lora(**inputs | {name: inputs[name][rows].clone() for name in ("x", "slots", "y")})

    whole = run(slice(None))
    for rows in ([129], [70], [0, 129, 64, 100]):
        assert torch.equal(run(rows), whole[rows])
