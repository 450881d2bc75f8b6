"""Tiny random checkpoints, and what transformers computes on them."""

import random

import torch
import transformers

from tokenloom import LLM, SamplingParams

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "vocab_size": 131,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def random_model(model_type, seed=0, device="cpu", **settings):
    config = transformers.AutoConfig.for_model(model_type, **(TINY | settings))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomize(model, seed)


def randomize(model, seed=0):
    """Every parameter and saved buffer is random, and attention is peaked: norms of one and zero biases hide bugs."""
    model = model.float().eval()
    generator = torch.Generator(model.device).manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if "norm" in name or name.endswith(("scale", "layer_scalar")):
            tensor.normal_(tensor.mean().item(), 0.3, generator=generator)  # some are centred on zero
        elif name.endswith("A_log"):  # so that recurrent states remember more than a few tokens
            tensor.normal_(-3.0, 1.5, generator=generator)
        else:
            tensor.normal_(0.0, 0.3 if tensor.ndim <= 1 else 1.5 * tensor.shape[-1] ** -0.5, generator=generator)
    return model


def save_random_model(folder, model_type, **settings):
    model = random_model(model_type, **settings)
    model.save_pretrained(folder)
    return model


def load(folder, **settings):
    return LLM(folder, **({"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True} | settings))


def random_prompts(*lengths, seed=0, vocab_size=TINY["vocab_size"]):
    draw = random.Random(seed)
    return [[draw.randrange(vocab_size) for _ in range(length)] for length in lengths]


def generate(llm, prompts, **settings):
    params = SamplingParams(**({"temperature": 0, "max_tokens": 8, "logprobs": 3} | settings))
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)


@torch.no_grad()
def reference_logprobs(model, token_ids):
    """Row i is the distribution of the token after token_ids[i]."""
    return model(torch.tensor([token_ids], device=model.device)).logits[0].float().log_softmax(-1).cpu()


def assert_matches(model, results, tolerance=1e-4, greedy=True):
    """Every logprob in the results is the model's; with `greedy`, every token is its likeliest too."""
    assert results
    for result in results:
        prompt = result.prompt_token_ids
        for output in result.outputs:
            expected = reference_logprobs(model, prompt + output.token_ids)
            assert len(output.logprobs) == len(output.token_ids)
            entries = list(enumerate(output.logprobs, len(prompt) - 1))
            if result.prompt_logprobs is not None:
                assert len(result.prompt_logprobs) == len(prompt)
                entries += enumerate(result.prompt_logprobs[1:])
            assert entries
            for position, entry in entries:
                for token_id, got in entry.items():
                    assert abs(got.logprob - expected[position, token_id]) < tolerance, (position, token_id)
            for position, token_id in enumerate(output.token_ids, len(prompt) - 1):
                assert not greedy or expected[position].max() - expected[position, token_id] < tolerance


def assert_matches_in_every_regime(model, folder, tolerance=1e-4, **settings):
    """Alone, in a batch, from the prefix cache, chunked, and after preemption."""
    prompts = random_prompts(23, 1, 40, 9)
    with load(folder, block_size=4, **settings) as llm:
        assert_matches(model, generate(llm, prompts[:1], prompt_logprobs=2), tolerance)
        batch = generate(llm, prompts)
        assert_matches(model, batch, tolerance)
        [again] = generate(llm, [prompts[2] + batch[2].outputs[0].token_ids + [5, 6]])
        assert again.num_cached_tokens == 44  # of 40 prompt tokens and the 7 generated ones that were fed back
        assert_matches(model, [again], tolerance)
        groups = len(llm.session.engine.engine.scheduler.config.paging.windows)
    with load(folder, block_size=4, max_num_batched_tokens=7, num_gpu_blocks_override=16 * groups, **settings) as llm:
        assert_matches(model, generate(llm, prompts, prompt_logprobs=1, max_tokens=4), tolerance)
        assert_matches(model, generate(llm, random_prompts(*[3] * 7, seed=1), max_tokens=30), tolerance)
        assert llm.session.engine.stats.preemptions > 0
        assert llm.session.engine.stats.used_pages == 0
