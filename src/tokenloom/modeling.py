"""The public parts from which another package builds a model family: see docs/adding-a-model.md."""

from tokenloom.kernels.batch import Batch
from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.layers.linear import Linear
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import RMSNorm
from tokenloom.models.decoder import Decoder, attention_shape
from tokenloom.parallel.equations import Parallel, Residual
from tokenloom.parallel.placement import Call, Fusion, Group, ModuleKind, ModuleSpec, Partial, Replicate, Shard

__all__ = [
    "Attention",
    "Batch",
    "Call",
    "Decoder",
    "Fusion",
    "GatedMLP",
    "Group",
    "Linear",
    "ModuleKind",
    "ModuleSpec",
    "Parallel",
    "Partial",
    "RMSNorm",
    "Replicate",
    "Residual",
    "Shard",
    "Site",
    "attention_shape",
]
