"""What another package builds a model family from."""

from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.layers.linear import Linear
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import RMSNorm
from tokenloom.models.decoder import Decoder, attention_shape
from tokenloom.parallel.placement import Call, Fusion, Group, ModuleKind, ModuleSpec, Partial, Replicate, Shard

__all__ = [
    "Attention",
    "Call",
    "Decoder",
    "Fusion",
    "GatedMLP",
    "Group",
    "Linear",
    "ModuleKind",
    "ModuleSpec",
    "Partial",
    "RMSNorm",
    "Replicate",
    "Shard",
    "Site",
    "attention_shape",
]
