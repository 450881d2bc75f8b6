"""A forward pass that is launched, and waits for its tokens to be sampled."""

from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.batch import Batch


class ForwardOutput(NamedTuple):
    """Each of the plan's sample rows has `query_len` consecutive rows of `logits`, `slots` and `positions`.

    A decode step's padding follows them.
    """

    batch: Batch
    aux: list[Tensor]  # the hidden states that a drafter reads, for all of the batch's tokens
    logits: Tensor
    slots: Tensor
    positions: Tensor
    query_len: int = 1
    logits_indices: Tensor | None = None  # with prompts: the batch's token for each row of logits
    next_token_ids: Tensor | None = None  # with prompts and a drafter: the token after each of the batch's, if known
