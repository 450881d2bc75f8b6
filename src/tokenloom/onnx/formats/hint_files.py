"""Polygraphy's hints format."""

import json
from pathlib import Path
from typing import Literal

import msgspec

from tokenloom.core.errors import ConfigError
from tokenloom.onnx.formats.files import StrPath, staged


class _Hint(msgspec.Struct, tag_field="polygraphy_class", tag=True):
    """Each class has the name that Polygraphy knows it by."""


class DistCollective(_Hint):
    group_size: int | None = 0
    root: int | None = -1
    nb_rank: int | None = 1
    reduce_op: str | None = "max"
    groups: list[int] | None = None


class FusedAttention(_Hint):
    is_causal: bool
    q_shuffle: list[int] | None = None
    k_shuffle: list[int] | None = None
    v_shuffle: list[int] | None = None
    nb_rank: int | None = None


class AttentionLayerHint(_Hint):
    q: str
    gather_kv: bool
    gather_q: bool
    replace: FusedAttention | None = None


class ShardTensor(_Hint):
    name: str
    seq_len_idx: int
    rank: int | None = None


class ShardHints(_Hint):
    parallelism: Literal["CP", "TP"]
    attention_layers: list[AttentionLayerHint]
    dist_collectives: DistCollective
    inputs: list[ShardTensor]
    outputs: list[ShardTensor]
    k_seq_len_idx: int | None = None
    v_seq_len_idx: int | None = None
    kv_rank: int | None = None


def read_hints(path: StrPath) -> ShardHints:
    try:
        fields = json.loads(Path(path).read_bytes())  # which detects UTF-16 and a byte order mark
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not JSON: {error}.") from None
    if isinstance(fields, dict) and "dist_collectives" not in fields:  # the form of Polygraphy 0.49.27
        fields["dist_collectives"] = {key: fields[key] for key in ("group_size", "root", "groups") if key in fields}
        fields["dist_collectives"]["reduce_op"] = fields.get("reduce_scatter_reduce_op")
    try:
        return msgspec.convert(fields, ShardHints, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} is not a hints file: {error}.") from None


def write_hints(hints: ShardHints, path: Path) -> None:
    with staged(path.parent) as scratch:
        (scratch / path.name).write_text(json.dumps(msgspec.to_builtins(hints), indent=4) + "\n", encoding="ascii")
