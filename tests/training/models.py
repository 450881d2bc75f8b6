"""A checkpoint, and the same model after a trainer has changed every parameter."""

import copy
from typing import Any, NamedTuple

import torch

from tests.models import catalog, tiny
from tests.moe import tiny as moe
from tests.oracle import generate, load, random_prompts, randomize, save_random_model

PROMPTS = random_prompts(37, 5, 18)
DENSE = {"llama": {}, "tied": {"tie_word_embeddings": True}}
GENERIC = {"gpt2": {}, "cohere": {}, "gemma": {"head_dim": 8}}


class Trained(NamedTuple):
    old_folder: Any
    new_folder: Any
    old: Any
    new: Any


def trained(folder, family):
    old_folder, new_folder = folder / "old", folder / "new"
    if family in catalog.FAMILIES:
        old = catalog.save_tiny(old_folder, family)
    elif family in tiny.FAMILIES:
        old = tiny.save_family(old_folder, family)
    else:
        old = save_random_model(
            old_folder, "llama" if family in DENSE else family, **(DENSE | GENERIC | moe.FAMILIES)[family]
        )
    new = randomize(copy.deepcopy(old), seed=1)
    with torch.no_grad():
        for buffer, before in zip(new.buffers(), old.buffers(), strict=True):
            buffer.copy_(before)
    new.save_pretrained(new_folder)
    return Trained(old_folder, new_folder, old, new)


def bits(llm):
    """Tokens and logprobs, to be compared exactly. A stale prefix would change them."""
    results = generate(llm, PROMPTS, max_tokens=4)
    return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]


def fresh_bits(folder, **settings):
    with load(folder, **settings) as llm:
        return bits(llm)
