"""What a drafter is shown, and what it must do."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from tokenloom.kernels.batch import Batch
from tokenloom.scheduler.sequence import SequenceState


class Computed(NamedTuple):
    """A forward pass. Each of its draws has `width` consecutive rows of the batch."""

    batch: Batch
    aux: list[Tensor]  # the hidden states that the specs capture, for all of the batch's rows
    logits: Tensor  # [draws * width, vocabulary]
    slots: Tensor  # [draws * width]
    positions: Tensor  # [draws * width]
    width: int = 1
    rows: Tensor | None = None  # each draw's row of the batch; None where the draws are the whole batch
    following: Tensor | None = None  # with `rows`, and for a drafter: the token after each row that does not draw


class Verified(NamedTuple):
    """For each draw: its first position, what was sampled at each of its rows, and how many of those hold."""

    slots: Tensor
    positions: Tensor
    sampled: Tensor  # [draws, width]
    kept: Tensor


class Drafter(Protocol):
    """It writes its guesses into `Slots.tokens`. Only `admit` runs outside CUDA graphs."""

    drafts_in_passes: bool  # false if `observe` leaves every draft, and `propose` has nothing to launch

    def admit(self, sequences: Sequence[SequenceState]) -> None: ...

    def observe(self, computed: Computed, verified: Verified) -> None:
        """Take in a step, after its slots have advanced. Leave each slot at least its first draft."""

    def propose(self, slots: Tensor, drafts: int, group_tokens: Sequence[int], token_mask: Tensor | None) -> None:
        """Right before a step, see to it that each slot has that many drafts."""
