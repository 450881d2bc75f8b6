"""Sampling on a GPU, by the token alone."""

from torch import Tensor

from tokenloom.kernels.gpu import sampling
from tokenloom.kernels.ops.sampling import SamplingTensors


def sample(logits: Tensor, slots: Tensor, positions: Tensor, draws: SamplingTensors) -> Tensor:
    """Always on float32, as after another request's penalties: the dtype decides the order of the kernels' sums."""
    return sampling.sample(logits.float(), slots, positions, draws)
