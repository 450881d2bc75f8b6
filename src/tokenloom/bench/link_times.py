"""The measured times of collectives, as `tokenloom check` stores them and `tokenloom plan` reads them."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tokenloom.core.errors import ConfigError, one_line

FORMAT_VERSION = 1
KIND = "check"

_Positive = Annotated[float, Meta(gt=0, lt=1e30)]


class GroupTimes(msgspec.Struct, frozen=True, kw_only=True):
    """Of an all-reduce in a group of that many consecutive ranks, while all other such groups do the same."""

    ranks: Annotated[int, Meta(ge=2)]
    latency_seconds: _Positive  # for one token; in a CUDA graph, where there are any
    bytes_per_second: _Positive  # that each rank sends, in a large one


class FusedTimes(msgspec.Struct, frozen=True, kw_only=True):
    """The start-up test of the kernel that reduces, adds and norms."""

    ranks: int
    max_tokens: int  # up to which it is taken
    problem: str  # why it is not
    seconds: dict[int, tuple[float, float]]  # by tokens: the kernel's, and those of an all-reduce and a norm


class Machine(msgspec.Struct, frozen=True, kw_only=True):
    """What the first stage of a check finds."""

    hardware: dict[str, Any]
    has_graphs: bool
    rounds_coarsely: bool  # the model has values of 16 bits or fewer
    header_seconds: float  # for all ranks to exchange a step's header
    collectives: list[GroupTimes]
    fused_reductions: list[FusedTimes]


def read_times(path: Path) -> dict[int, GroupTimes]:
    """By the size of the group."""
    remedy = "Write it with `tokenloom check MODEL [layout flags] --json FILE`."
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON: {one_line(error)}. {remedy}") from None
    if not isinstance(stored, dict) or stored.get("kind") != KIND:
        raise ConfigError(f"{path} does not hold the results of a check. {remedy}")
    if (version := stored.get("format_version")) != FORMAT_VERSION:
        raise ConfigError(f"{path} has format_version {version}, and this release reads {FORMAT_VERSION}. {remedy}")
    try:
        groups = msgspec.convert(stored.get("collectives"), list[GroupTimes])
    except msgspec.ValidationError as error:
        raise ConfigError(f"The collectives in {path} are not valid: {error}.") from None
    if not groups:
        raise ConfigError(f"{path} is of a check on one rank, so it has no times of collectives.")
    return {group.ranks: group for group in groups}
