"""Commands that change an engine between two steps. Every rank obeys each, and the sender waits for the outcome."""

from typing import Any, Literal

import msgspec

PauseMode = Literal["abort", "wait", "keep"]
SleepTag = Literal["weights", "kv_cache"]
UpdateScope = Literal["whole", "bucket"]  # a bucket may add to the calls before it, and leave the rest to later ones

BUCKET_BYTES = 2**28  # new weights travel about so many at a time


class _Command(msgspec.Struct, frozen=True, tag=True):
    pass


class ResetPrefixCache(_Command, frozen=True):
    """Running requests give up their pages too, and compute them again."""


class ResetEncoderCache(_Command, frozen=True):
    """Forgets the vision tower's results."""


class LoadAdapter(_Command, frozen=True):
    key: str  # what requests name in `EngineRequest.adapter`
    path: str


class UnloadAdapter(_Command, frozen=True):
    key: str


class Pause(_Command, frozen=True):
    """Requests wait until `Resume`. In mode "wait" those that the engine has go on, and it refuses until they end."""

    mode: PauseMode


class Resume(_Command, frozen=True):
    pass


class Sleep(_Command, frozen=True):
    """Gives up the KV cache and the weights. Level 1 keeps the weights in host memory."""

    level: Literal[1, 2]


class WakeUp(_Command, frozen=True):
    tags: list[SleepTag]


class CheckServing(_Command, frozen=True):
    """Refused if a request could not run now. With `may_wait`, a pause or an update under way is no reason."""

    may_wait: bool


class TensorHeader(msgspec.Struct, frozen=True, array_like=True):
    name: str
    dtype: str
    shape: list[int]


class OpenUpdate(_Command, frozen=True):
    """Begins a call that brings weights. Requests wait until the weights are a whole model again."""

    scope: UpdateScope


class ExpectWeights(_Command, frozen=True):
    """Checks tensors that are still to come, so that a fault shows before the first is written."""

    headers: list[TensorHeader]


class WriteTensors(_Command, frozen=True):
    """For an engine in the sender's process. To others they travel in a file."""

    tensors: dict[str, Any]


class WriteFile(_Command, frozen=True):
    path: str  # safetensors


class WriteFolder(_Command, frozen=True):
    path: str


class JoinTrainer(_Command, frozen=True):
    """Forms the group in which a trainer broadcasts, as its rank 0."""

    host: str
    port: int
    rank_offset: int
    world_size: int


class ReceiveWeights(_Command, frozen=True):
    """The trainer broadcasts these tensors, in this order."""

    headers: list[TensorHeader]


class CloseUpdate(_Command, frozen=True):
    """Ends the call."""

    is_partial: bool = False  # the tensors that it did not bring stay as they are


class AbandonUpdate(_Command, frozen=True):
    reason: str


UpdateCommand = (
    OpenUpdate
    | ExpectWeights
    | WriteTensors
    | WriteFile
    | WriteFolder
    | JoinTrainer
    | ReceiveWeights
    | CloseUpdate
    | AbandonUpdate
)
ServingCommand = Pause | Resume | Sleep | WakeUp | CheckServing
Control = ResetPrefixCache | ResetEncoderCache | LoadAdapter | UnloadAdapter | ServingCommand | UpdateCommand
