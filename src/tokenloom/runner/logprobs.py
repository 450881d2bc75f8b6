"""Log-probabilities, always of the raw logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.core.protocol import TokenLogprobs


def pack_logprobs(logits: Tensor, token_ids: Tensor, top: int) -> Tensor:
    """[rows, 2 + 2 * top] float32, for one copy to the host: logprob, rank, then the top ids and their logprobs."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    chosen = logprobs.gather(1, token_ids.long()[:, None])
    rank = (logprobs > chosen).sum(-1, keepdim=True, dtype=torch.float32) + 1
    best = logprobs.topk(min(top, logits.shape[1]))
    return torch.cat([chosen, rank, best.indices.float(), best.values], 1)


def unpack_logprobs(row: Sequence[float], top: int) -> TokenLogprobs:
    packed = len(row) // 2 - 1
    top = min(top, packed)
    return TokenLogprobs(row[0], int(row[1]), [int(id_) for id_ in row[2 : 2 + top]], list(row[2 + packed :][:top]))
