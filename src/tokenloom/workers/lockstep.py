"""Keeps the ranks of a replica in step, with one small header from each, between planning a step and running it."""

from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

import msgspec

from tokenloom.core.errors import EngineDeadError
from tokenloom.core.protocol import RequestEvent
from tokenloom.scheduler.step_plan import PlanSize, StepPlan
from tokenloom.workers.peers import Peers


class _Header(msgspec.Struct, array_like=True):
    tokens_hash: int  # of all that the rank has drawn so far
    plan_hash: int
    size: PlanSize
    is_busy: bool
    commands: list[msgspec.Raw]  # only from the first rank


class Agreement(NamedTuple):
    sizes: list[PlanSize]  # of each data-parallel group's plan
    is_busy: bool  # any group
    commands: list[msgspec.Raw]  # to obey once this step is launched


class Lockstep:
    """The ranks of a tensor-parallel group must make the same plans and draw the same tokens. If they do not, all
    ranks stop before the step's first collective, which would hang or mix up requests."""

    def __init__(self, peers: Peers, tensor_parallel: int) -> None:
        self._peers = peers
        self._tensor_parallel = tensor_parallel
        self._tokens_hash = 0
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(_Header).decode

    def note_events(self, events: Sequence[RequestEvent]) -> None:
        if self._tensor_parallel > 1 and events:
            drawn = [(event.request_id, event.token_ids, event.finish_reason) for event in events]
            self._tokens_hash = crc32(self._encode(drawn), self._tokens_hash)

    def agree(self, plan: StepPlan, is_busy: bool, commands: list[msgspec.Raw]) -> Agreement:
        own = _Header(self._tokens_hash, self._hash(plan), plan.size, is_busy, commands)
        headers = [self._decode(message) for message in self._peers.exchange(self._encode(own))]
        for rank, header in enumerate(headers):
            first = rank - rank % self._tensor_parallel
            if header.tokens_hash != headers[first].tokens_hash:
                raise self._split(first, rank, "drew different tokens in the last step")
            if header.plan_hash != headers[first].plan_hash:
                tokens = f"of {headers[first].size.tokens} and {header.size.tokens} tokens"
                raise self._split(first, rank, f"made different plans for a step, {tokens}")
        sizes = [header.size for header in headers[:: self._tensor_parallel]]
        return Agreement(sizes, any(header.is_busy for header in headers), headers[0].commands)

    def _hash(self, plan: StepPlan) -> int:
        if self._tensor_parallel == 1:
            return 0
        admitted = [(own.slot, own.request.id, own.request.sampling.seed, own.adapter_slot) for own in plan.admitted]
        chunks = [(chunk.request_id, chunk.slot, chunk.start, chunk.token_ids, chunk.samples) for chunk in plan.chunks]
        pages = plan.block_table_updates, plan.page_copies, plan.state_copies
        return crc32(self._encode((admitted, plan.decodes, chunks, plan.max_query_len, pages)))

    def _split(self, first: int, other: int, what: str) -> EngineDeadError:
        first, other = (self._peers.first_rank + rank for rank in (first, other))
        return EngineDeadError(
            f"Ranks {first} and {other} serve the same requests, but {what}. Their cards, versions or plug-ins may "
            "differ; `tokenloom check` compares a layout with one rank."
        )
