"""The logits of the distribution that a token was drawn from, for --logprobs-mode processed_logprobs."""

import torch
from torch import Tensor


def processed_logits(logits: Tensor, filters: Tensor, token_ids: Tensor, most_kept: int) -> Tensor:
    """Float32 logits over the temperature, with minus infinity for the tokens that the filters removed.

    `filters` are the rows' own, as in `SamplingTensors`. `most_kept` is the largest top-k among rows with top-k or
    top-p: the vocabulary if one has only top-p, and 0 if none has either. Greedy rows are left as they are.
    """
    temperature, top_k, top_p, min_p = filters.T[:, :, None]
    x = (logits.float() - logits.amax(-1, keepdim=True)) / torch.where(temperature > 0, temperature, 1.0)
    floor = min_p.log()
    if most_kept:
        descending = x.topk(most_kept).values
        kth = descending.gather(1, torch.where(top_k > 0, top_k.long(), most_kept).clamp(max=most_kept) - 1)
        kth = kth.masked_fill(top_k <= 0, -torch.inf)
        # In integers, whose sums have the same bits in any order, and so beside any other rows.
        total, mass = (_fixed_point(y.masked_fill(y < kth, -torch.inf).exp()) for y in (x, descending))
        before = mass.cumsum(-1) - mass
        kept = (before < top_p.double() * total.sum(-1, keepdim=True)).sum(-1, keepdim=True)
        least = descending.gather(1, kept.clamp(min=1) - 1).masked_fill(top_p >= 1, -torch.inf)
        floor = torch.maximum(floor, torch.maximum(kth, least))
    floor = floor.masked_fill((temperature == 0) & (top_k != 1), -torch.inf)
    # The sampler sums in another order, and may keep a token more at top-p's edge.
    floor = torch.minimum(floor, x.gather(1, token_ids.long()[:, None]))
    return x.masked_fill_(x < floor, -torch.inf)


def _fixed_point(mass: Tensor) -> Tensor:
    return (mass * 2.0**40).long()
