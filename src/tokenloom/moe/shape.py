"""What a model says about its mixture of experts."""

from dataclasses import dataclass

from tokenloom.kernels.ops.activation import SILU, Gate
from tokenloom.kernels.ops.routing import Routing

__all__ = ["Gate", "MoEShape", "Names", "Routing"]


@dataclass(frozen=True, kw_only=True)
class Names:
    """The names of a family's MoE tensors. loading/experts.py reads experts one by one, or else stacked."""

    block: str | None = None  # the block's own name, where the module's is another; "" for its parent's
    router: str = "gate"
    one_by_one: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # under experts.N
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")  # [E, 2I, H] and [E, H, I]
    interleaved: bool = False  # gpt-oss's stacks instead: inputs first or MXFP4, gate and up alternating
    correction: str | None = None  # by default, the router's e_score_correction_bias
    may_be_transposed: bool = False  # stacks may have their inputs first, and their shapes tell
    shared: str = "shared_experts"
    shared_gate: str = "shared_expert_gate"


@dataclass(frozen=True, kw_only=True)
class MoEShape:
    """The sizes and the routing of an MoE layer."""

    hidden_size: int
    width: int  # of one expert
    routing: Routing  # the layer fills in what it says about shared experts
    shared_width: int = 0  # of all shared experts together
    shared_gate: bool = False  # their output is scaled by sigmoid(x @ shared_gate.T)
    bias: bool = False  # of the routed experts' matrices
    router_size: int | None = None  # of the router's input, where the experts work in a narrower latent
    router_bias: bool = False
    corrected: bool = False  # the router has an e_score_correction_bias
    gate: Gate = SILU
    names: Names = Names()
