"""Runs the tiny checkpoints that see."""

from tests.oracle import load
from tests.vision.checkpoints import ID, noise
from tokenloom import SamplingParams

WIDE, TALL, SMALL = noise(70, 30, 1), noise(21, 38, 2), noise(17, 17, 3)


def start(reference, **settings):
    return load(reference.folder, **{"skip_tokenizer_init": False, "block_size": 4} | settings)


def generate(llm, prompts, **settings):
    """Replies have no special tokens, which transformers would take for further pictures."""
    usual = {"temperature": 0, "max_tokens": 6, "logprobs": 3, "ignore_eos": True}
    return llm.generate(prompts, SamplingParams(**usual | settings, logit_bias=dict.fromkeys(ID.values(), -100)))


def engine_of(llm):
    return llm.session.engine.engine


def encoder_of(llm):
    return engine_of(llm).runner.pictures.encoder


def mixed_prompts(reference):
    """Two pictures of unequal size in one prompt, then text and other pictures."""
    return [
        reference.prompt("See the {} and\n{}\nthen say all.", WIDE, TALL),
        reference.prompt("Only a text, and a longer one than a page."),
        reference.prompt("{}{} Which?", SMALL, WIDE),
        reference.prompt("T"),
    ]
