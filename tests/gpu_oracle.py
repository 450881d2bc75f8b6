"""What "matches in bf16" means: at real widths and in every bucket, the error against float32 is at most twice that
of transformers' own bf16."""

import copy

import torch

from tests.oracle import generate, load, random_prompts


@torch.no_grad()
def _logprobs(model, sequences):
    """Of every sequence but its last token. Padding stands behind, where causal attention never sees it."""
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(tokens[:-1]) for tokens in sequences], batch_first=True)
    return model(padded.cuda()).logits.float().log_softmax(-1).cpu()


def logprob_errors(results, exact, peer):
    """The root mean square of our error and of the peer's, over every logprob that we returned."""
    sequences = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    index, ours = [], []
    for row, result in enumerate(results):
        entries = list(enumerate(result.outputs[0].logprobs, len(result.prompt_token_ids) - 1))
        for position, entry in entries + list(enumerate((result.prompt_logprobs or [])[1:])):
            index += [(row, position, token_id) for token_id in entry]
            ours += [got.logprob for got in entry.values()]
    truth, theirs = (_logprobs(model, sequences)[tuple(torch.tensor(index).T)] for model in (exact, peer))
    return [(values - truth).square().mean().sqrt().item() for values in (torch.tensor(ours), theirs)]


def rounded_copy(model, dtype=torch.bfloat16):
    """Buffers, such as the rotary frequencies, stay as they are."""
    peer = copy.deepcopy(model)
    for parameter in peer.parameters():
        parameter.data = parameter.data.to(dtype)
    return peer


def round_weights(model, dtype=torch.bfloat16):
    """`model` stays in float32. Returns its copy in `dtype`."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype).float()
    return rounded_copy(model, dtype)


def assert_matches_in_16_bits(model, folder, dtype=torch.bfloat16, **settings):
    """`model` is a float32 model on the GPU, with a small vocabulary. It is saved to `folder` in `dtype`."""
    peer = round_weights(model, dtype)
    peer.save_pretrained(folder)
    assert_as_close_as_peer(model, peer, folder, dtype=dtype, **settings)


def assert_as_close_as_peer(model, peer, folder, **settings):
    settings = {"device": "cuda", "num_gpu_blocks_override": 4096} | settings
    vocab_size = model.config.get_text_config().vocab_size
    with load(folder, **settings) as llm:
        batches = [(3,), (700,), (40, 900, 5), (250,)]
        batches += [
            [5 + row % 37 for row in range(max(1, size - 1))]
            for size in llm.session.engine.engine.runner.decode_steps.buckets
        ]
        for seed, lengths in enumerate(batches):
            prompts = random_prompts(*lengths, seed=seed, vocab_size=vocab_size)
            tokens = max(4, 48 // len(prompts))
            results = generate(llm, prompts, max_tokens=tokens, logprobs=20, prompt_logprobs=1 if seed == 2 else None)
            ours, theirs = logprob_errors(results, model, peer)
            assert ours <= 2 * theirs, (len(prompts), ours, theirs)
        longer = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
        results = generate(llm, longer, logprobs=20)
        ours, theirs = logprob_errors(results, model, peer)
        assert ours <= 2 * theirs, ("from the prefix cache", ours, theirs)
