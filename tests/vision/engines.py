"""Runs the tiny checkpoints that see."""

from tests.oracle import load
from tests.vision.checkpoints import ID, noise, toy_tokenizer
from tokenloom import SamplingParams
from tokenloom.core.protocol import EngineRequest, Sampling
from tokenloom.media.files import from_image
from tokenloom.media.processor import PictureProcessor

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


def engine_request(llm, name, prompt, **settings):
    """What the front end would send for one of `Reference.prompt`'s."""
    tokenizer, images = toy_tokenizer(), prompt.get("multi_modal_data", {}).get("image", ())
    processor = PictureProcessor(llm.session.engine.info.pictures, llm.session.frontend.tokenizer)
    token_ids, pictures, _ = processor.expand(tokenizer(prompt["prompt"]).input_ids, list(map(from_image, images)))
    usual = {"max_tokens": 4, "sampling": Sampling(temperature=0)}
    return EngineRequest(id=name, prompt_token_ids=token_ids, pictures=pictures, **usual | settings)


def last_events(engine):
    """Runs it until it is idle."""
    events = []
    while engine.is_busy:
        events += engine.step()
    return {event.request_id: event for event in events if event.finish_reason}
