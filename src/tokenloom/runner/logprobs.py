"""Log-probabilities on their way to the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.core.protocol import TokenLogprobs
from tokenloom.kernels.ops.logprobs import Logprobs


def pack_logprobs(logprobs: Logprobs) -> Tensor:
    """[rows, 2 + 2 * top] float32, for one copy to the host: logprob, rank, then the top ids and their logprobs."""
    return torch.cat(logprobs, 1)


def unpack_logprobs(row: Sequence[float], top: int) -> TokenLogprobs:
    packed = len(row) // 2 - 1
    top = min(top, packed)
    return TokenLogprobs(row[0], int(row[1]), tuple(map(int, row[2 : 2 + top])), tuple(row[2 + packed :][:top]))
