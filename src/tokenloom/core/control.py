"""Commands that change an engine between two steps. Every rank obeys each, and the sender waits for the outcome."""

from typing import Literal

import msgspec

PauseMode = Literal["abort", "wait", "keep"]
SleepTag = Literal["weights", "kv_cache"]


class _Command(msgspec.Struct, frozen=True, tag=True):
    pass


class ResetPrefixCache(_Command, frozen=True):
    """Running requests give up their pages too, and compute them again."""


class LoadAdapter(_Command, frozen=True):
    key: str  # what requests name in `EngineRequest.adapter`
    path: str


class UnloadAdapter(_Command, frozen=True):
    key: str


Control = ResetPrefixCache | LoadAdapter | UnloadAdapter
