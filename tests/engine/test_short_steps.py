"""The padding of short steps, and the gaps that layers leave. Real graphs replay them in test_gpu.py."""

import pytest
import torch

from tests.engine.drafters import save_case
from tests.oracle import assert_matches, generate, load, random_prompts, save_random_model
from tokenloom.modeling import GatedMLP
from tokenloom.runner.piecewise import ShortSteps, short_step_sizes


class RunAgain:
    """Stands in for `Graphs`. Like a graph, it shows the real batch to nothing but the gaps."""

    def __init__(self):
        self.batches = []

    def capture_with_gaps(self, run):
        def replay(batch):
            self.batches.append(batch)
            return run(lambda call, tensors: call(batch, *tensors))

        return replay


@pytest.mark.parametrize("name", ["ngram, windows", "eagle3, qwen3", "mtp, deepseek", "mtp, qwen3.5"])
def test_padded_steps_match_transformers_and_draft_the_same(tmp_path, name):
    target, _, config = save_case(tmp_path, name)
    prompts, graphs, accepted = random_prompts(23, 1, 90, 7, 16, vocab_size=6), RunAgain(), []
    settings = {"speculative_config": config | {"adaptive": False}, "max_num_batched_tokens": 40, "max_num_seqs": 3}
    for padded in (False, True):
        with load(tmp_path, **settings) as llm:
            runner = llm.session.engine.engine.runner
            if padded:
                sizes = short_step_sizes(runner._executor, 40)
                runner._short_steps = ShortSteps(runner._executor, sizes, graphs, runner.slots.transfers)
            assert_matches(target, generate(llm, prompts, max_tokens=20, prompt_logprobs=1), 3e-4)
            accepted.append(llm.session.engine.stats.accepted_tokens)
    assert accepted[0] == accepted[1] > 0
    assert any(batch.decode and len(batch.token_ids) not in sizes for batch in graphs.batches)


def test_a_module_from_elsewhere_that_takes_the_batch_always_gets_the_real_one(tmp_path):
    class ReadsPositions(GatedMLP):
        def forward(self, x, batch, norm, residual):
            return x * torch.cat([rows.positions for rows in (*batch.decode, *batch.prefill)])[:, None]

    save_random_model(tmp_path, "llama")
    with load(tmp_path) as llm:
        executor = llm.session.engine.engine.runner._executor
        assert short_step_sizes(executor, 100) == [16, 32, 64, 100]
        executor.model.model.layers[1].mlp.__class__ = ReadsPositions
        assert short_step_sizes(executor, 100) == []
