"""Updates, sleep and the host tier under real CUDA graphs."""

import pytest
import torch

from tests.oracle import assert_matches, generate, load, random_prompts
from tests.training.models import PROMPTS, trained

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["tied", "qwen3_moe", "qwen3_5", "deepseek_v3", "gpt2"])
def test_graphs_read_new_weights_and_come_back_after_sleep(tmp_path, family):
    models = trained(tmp_path, family)
    with load(models.old_folder, device="cuda", enable_sleep_mode=True, gpu_memory_utilization=0.3) as llm:
        generate(llm, PROMPTS)
        llm.update_weights((name, tensor.cuda()) for name, tensor in models.new.named_parameters())
        assert_matches(models.new, generate(llm, PROMPTS), 3e-4)
        for level, source in [(1, models.new), (2, models.old)]:
            awake = torch.cuda.memory_reserved()
            llm.sleep(level)
            assert torch.cuda.memory_reserved() < awake / 10
            taken = torch.full([2**26], torch.nan, device="cuda")  # so that addresses change
            llm.wake_up()
            if level == 2:
                llm.update_weights(models.old_folder)
            assert_matches(source, generate(llm, PROMPTS), 3e-4)
            del taken


def test_processed_logprobs_are_tempered(tmp_path):
    models = trained(tmp_path, "llama")
    with load(models.old_folder, device="cuda", logprobs_mode="processed_logprobs", num_gpu_blocks_override=64) as llm:
        results = generate(llm, PROMPTS, temperature=0.5, top_p=1 - 1e-6, seed=0)
    models.old.lm_head.weight.data *= 2
    assert_matches(models.old, results, 6e-4, greedy=False)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_pages_come_back_from_the_host(tmp_path, family):
    models, prompts = trained(tmp_path, family), random_prompts(*[200] * 8)
    with load(models.old_folder, device="cuda", kv_offloading_size=0.1, num_gpu_blocks_override=40) as llm:
        generate(llm, prompts)
        assert_matches(models.old, generate(llm, prompts), 3e-4)
        assert llm.session.engine.stats.host_cached_tokens > 0
