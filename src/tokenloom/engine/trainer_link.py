"""An engine's end of a trainer's broadcasts."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from tokenloom.core.control import BUCKET_BYTES, JoinTrainer
from tokenloom.core.errors import ConfigError, InvalidRequestError, ModelError, TokenloomError, one_line
from tokenloom.core.options import EngineOptions
from tokenloom.parallel.broadcast import BroadcastGroup
from tokenloom.parallel.launch import RankInfo


class TrainerLink:
    def __init__(self, options: EngineOptions, rank_info: RankInfo, device: torch.device) -> None:
        self._options, self._rank_info, self._device = options, rank_info, device
        self._group: BroadcastGroup | None = None

    def join(self, command: JoinTrainer) -> None:
        """A trainer that starts again joins anew."""
        options, config = self._options, self._options.weight_transfer_config
        if config is None:
            raise ConfigError('Broadcasts need --weight-transfer-config \'{"backend": "nccl"}\', or "gloo".')
        if config.backend == "nccl" and self._device.type != "cuda":
            raise ConfigError('NCCL needs a GPU. On a CPU, use --weight-transfer-config \'{"backend": "gloo"}\'.')
        if not 1 <= command.rank_offset <= command.world_size - self._rank_info.world_size:
            raise InvalidRequestError(
                f"A world_size of {command.world_size} has no room for the trainer as rank 0, and "
                f"{self._rank_info.world_size} ranks from rank_offset {command.rank_offset} on."
            )
        self._group, rank = None, command.rank_offset + self._rank_info.rank
        try:
            self._group = BroadcastGroup(
                config.backend, command.host, command.port, rank, command.world_size, options.step_timeout
            )
        except RuntimeError as error:
            where = f"{command.host}:{command.port}"
            raise InvalidRequestError(f"No trainer could be joined at {where}: {one_line(error)[:200]}") from None

    @contextmanager
    def receiving(self, expected: Sequence[tuple[str, Tensor]]) -> Iterator["Broadcast"]:
        """What the block leaves is received and dropped, so that a refusal does not leave the trainer hanging."""
        if self._group is None:
            raise InvalidRequestError("No trainer is joined. Call /init_weight_transfer_engine first.")
        broadcast = Broadcast(self._group, expected)
        try:
            yield broadcast
        finally:
            with suppress(TokenloomError):
                while not broadcast.is_done:
                    broadcast.next_bucket()
            if broadcast.has_failed:
                self._group = None


class Broadcast:
    """The tensors of one command, in the order in which they are sent."""

    def __init__(self, group: BroadcastGroup, expected: Sequence[tuple[str, Tensor]]) -> None:
        self.has_failed = False
        self._group = group
        self._to_come = deque(expected)

    @property
    def is_done(self) -> bool:
        return self.has_failed or not self._to_come

    def next_bucket(self) -> list[tuple[str, Tensor]]:
        bucket, size = [], 0
        while self._to_come and size < BUCKET_BYTES:
            name, like = self._to_come.popleft()
            try:
                self._group.broadcast(tensor := torch.empty_like(like, device=self._group.device))
            except RuntimeError as error:
                self.has_failed = True
                raise ModelError(f"The broadcast broke off at {name}: {one_line(error)[:200]}") from None
            bucket.append((name, tensor))
            size += like.nbytes
        return bucket
