"""Real TRL trains through the adapter. Its logprobs would part from ours on stale weights, or on raw logprobs."""

import shutil

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset

from tests.oracle import SMOLLM2, save_random_model
from tests.training.conftest import KEY
from tokenloom.trl import GRPOTrainer

STEPS = 5


def train(model, output, learning_rate=1e-2, trainer=None, **settings):
    """The largest gap between TRL's logprobs and ours in each step."""
    config = trl.GRPOConfig(
        str(output),
        use_vllm=True,
        use_cpu=True,
        bf16=False,
        temperature=0.7,
        max_steps=STEPS,
        learning_rate=learning_rate,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=12,
        vllm_max_model_length=128,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        seed=0,
        **settings,
    )
    policy = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    before = [parameter.detach().clone() for parameter in policy.parameters()]
    grpo = GRPOTrainer(
        model=policy,
        args=config,
        reward_funcs=lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
        train_dataset=Dataset.from_dict(
            {"prompt": ["One prompt, which comes again in every step and spans pages:"] * 8}
        ),
        **trainer or {},
    )
    grpo.train()
    if isinstance(grpo.model, peft.PeftModel):
        policy = grpo.model.merge_and_unload()
    assert (
        max((old - new).abs().max() for old, new in zip(before, policy.parameters(), strict=True)) > learning_rate / 10
    )
    name = "sampling/sampling_logp_difference/max"
    gaps = [entry[name] for entry in grpo.state.log_history if name in entry]
    assert len(gaps) == STEPS
    return gaps


@pytest.mark.parametrize("sleeps", [False, True])
def test_grpo_beside_the_engine(policy, tmp_path, sleeps):
    assert max(train(policy[0], tmp_path, vllm_enable_sleep_mode=sleeps)) < 1e-4


def test_grpo_on_a_peft_model(policy, tmp_path):
    adapter = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    assert max(train(policy[0], tmp_path, trainer={"peft_config": adapter})) < 1e-4


def test_grpo_on_the_generic_path_with_a_model_that_is_saved_under_other_names(policy, tmp_path):
    shutil.copytree(policy[0], folder := tmp_path / "policy")
    save_random_model(folder, "gpt_neox", vocab_size=policy[1].config.vocab_size)
    assert max(train(folder, tmp_path)) < 1e-4


def test_the_gap_shows_stale_weights(policy, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenloom.LLM.update_weights", lambda *_: None)
    first, *later = train(policy[0], tmp_path)
    assert first < 1e-4 and min(later) > 0.01


def test_grpo_through_a_server(policy, server, free_port, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_API_KEY", KEY)
    gaps = train(policy[0], tmp_path, vllm_mode="server", vllm_server_base_url=server.url, vllm_group_port=free_port)
    assert max(gaps) < 1e-4


@pytest.mark.opt_in
def test_grpo_on_trained_weights(tmp_path):
    gaps = train(SMOLLM2, tmp_path, 1e-5, {"engine_settings": {"dtype": "float32"}})
    print(gaps)
    assert max(gaps) < 1e-4
