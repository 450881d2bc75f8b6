"""Shards ONNX graphs over several devices, and proves the result right. Needs the extra `tokenloom[onnx]`."""

from tokenloom.onnx.api import hints, run, shard, verify
from tokenloom.onnx.errors import ShardingError, VerificationError
from tokenloom.onnx.report import ShardReport
from tokenloom.onnx.verification import Verification

__all__ = ["ShardReport", "ShardingError", "Verification", "VerificationError", "hints", "run", "shard", "verify"]
