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


def save_adapter(base, folder, targets, seed=0, size=0.5, through_transformers=False, **config):
    """Both factors are random. `size` is about how large the change is, beside a weight of unit gain."""
    config = peft.LoraConfig(target_modules=targets, **({"r": 4, "lora_alpha": 6} | config))
    with warnings.catch_warnings(action="ignore"):
        model = copy.deepcopy(base)
        if through_transformers:
            model.add_adapter(config)
        else:
            model = peft.get_peft_model(model, config)
        generator = torch.Generator(base.device).manual_seed(seed)
        for name, tensor in model.named_parameters():
            if "lora_" in name and tensor.ndim > 1:
                gain = size if "_B" in name else 1.0
                tensor.data.normal_(0.0, gain * tensor.shape[1] ** -0.5, generator=generator)
        model.save_pretrained(folder)
    return Tuned(model.eval(), LoRARequest(folder.name, seed + 1, folder))


def save_wide_adapter(base, folder, ends=ENDS, **settings):
    """It changes all that PEFT can change: every linear layer, stack of experts and router, and the named ends."""
    modules, parameters = [], []
    for name, module in base.named_modules():
        last = name.rpartition(".")[2]
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding) and (last in ends or not _is_end(module, last)):
            is_mambas_output = "mamba" in type(base.get_submodule(name.rpartition(".")[0])).__name__.lower()
            modules += [] if is_mambas_output and last == "out_proj" else [name]
        elif last in ("experts", "gate", "router"):
            own = module.named_parameters(recurse=False)
            parameters += [f"{name}.{part}" for part, weight in own if weight.ndim > 1 and "bias" not in part]
    return save_adapter(base, folder, modules, target_parameters=parameters or None, **settings)


def _is_end(module, name):
    return name == "lm_head" or isinstance(module, torch.nn.Embedding)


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
