"""The drafter's interface."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from tokenloom.runner.forward_output import ForwardOutput
from tokenloom.scheduler.step_plan import Admission


class Verified(NamedTuple):
    """The verifier's result, with one row for each request."""

    slots: Tensor
    positions: Tensor  # of its first token in the step
    sampled: Tensor  # [requests, query length]
    num_accepted: Tensor  # how many of those hold, from 1 on


class Drafter(Protocol):
    """Guesses each request's next tokens, and writes them into `Slots.token_ids`. Only `admit` runs outside graphs."""

    drafts_in_passes: bool  # false if `observe` leaves every draft, and `propose` has nothing to launch

    def admit(self, admitted: Sequence[Admission]) -> None: ...

    def observe(self, forward: ForwardOutput, verified: Verified) -> None:
        """Take in a step, after its slots have advanced. Leave each slot at least its first draft."""

    def propose(self, slots: Tensor, drafts: int, group_tokens: Sequence[int], token_mask: Tensor | None) -> None:
        """Right before a step, see to it that each slot has that many drafts."""
