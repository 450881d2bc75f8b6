"""Shards ONNX graphs over several devices, and verifies the result. Needs the extra `[onnx]`.

`api.shard` runs the stages in order: `analysis`, `planning`, `rewriting` and `verification`. They share `formats`, and
`runtime`, which runs graphs. A tensor is "whole" if it is replicated on every rank.
"""

from tokenloom.onnx.api import hints, run, shard, verify
from tokenloom.onnx.errors import ShardingError, VerificationError
from tokenloom.onnx.report import ShardReport
from tokenloom.onnx.verification import Verification

__all__ = ["ShardReport", "ShardingError", "Verification", "VerificationError", "hints", "run", "shard", "verify"]
