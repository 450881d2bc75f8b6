"""Random adapters that PEFT saves, and PEFT's own model as their oracle."""

import copy
import warnings
from typing import NamedTuple

import peft
import torch

from tests.oracle import assert_matches, reference_logprobs
from tokenloom import LoRARequest, SamplingParams

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
ENDS = ["embed_tokens", "lm_head"]


class Tuned(NamedTuple):
    model: torch.nn.Module
    request: LoRARequest | None  # None: the base model


def save_adapter(base, folder, targets, seed=0, size=0.5, **config):
    """Both factors are random. `size` is about how large the change is, beside a weight of unit gain."""
    config = peft.LoraConfig(target_modules=targets, **({"r": 4, "lora_alpha": 6} | config))
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base), config).eval()
        generator = torch.Generator(base.device).manual_seed(seed)
        for name, tensor in model.named_parameters():
            if "lora_" in name:
                gain = size if "_B" in name else 1.0
                tensor.data.normal_(0.0, gain * tensor.shape[1] ** -0.5, generator=generator)
        model.save_pretrained(folder)
    return Tuned(model, LoRARequest(folder.name, seed + 1, folder))


def generate_with(llm, prompts, tuned, **settings):
    params = SamplingParams(**({"temperature": 0, "max_tokens": 5, "logprobs": 3} | settings))
    return llm.generate(prompts, params, lora_request=[own.request for own in tuned])


def assert_each_matches(llm, prompts, tuned, tolerance=2e-4, **settings):
    """One batch, in which each prompt has its own adapter."""
    results = generate_with(llm, prompts, tuned, **settings)
    for own, result in zip(tuned, results, strict=True):
        assert_matches(own.model, [result], tolerance)
    return results


def assert_all_differ(tuned, prompt):
    """Or a match would not show that the right adapter ran."""
    logprobs = [reference_logprobs(own.model, prompt) for own in tuned]
    assert all((one - other).abs().max() > 0.02 for at, one in enumerate(logprobs) for other in logprobs[:at])
