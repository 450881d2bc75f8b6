"""Nemotron-H and Nemotron 3: each layer is one branch, of Mamba-2, attention without rotary, an MLP or experts."""

from dataclasses import replace

from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.ops.activation import RELU2
from tokenloom.layers.attention import Attention
from tokenloom.layers.base import Site
from tokenloom.layers.embedding import Embedding, Head
from tokenloom.layers.linear import Linear
from tokenloom.layers.mamba import Mamba2, MambaShape
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import RMSNorm
from tokenloom.models.decoder import Config, attention_shape, require
from tokenloom.models.deepseek_v3 import experts_of
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import MoEShape, Names
from tokenloom.parallel.equations import Equation, Parallel, Residual


class NemotronH(nn.Module):
    """The decoder, under this family's own names."""

    def __init__(self, site: Site, config: Config) -> None:
        super().__init__()
        require(config, mamba_hidden_act="silu", mlp_hidden_act="relu2", attention_bias=False, sliding_window=None)
        self.backbone = nn.Module()
        self.backbone.embeddings = embedding = Embedding(site, config.vocab_size, config.hidden_size)
        self.backbone.layers = nn.ModuleList(NemotronBlock(site, config, kind) for kind in config.layer_types)
        self.backbone.norm_f = RMSNorm(site, config.hidden_size, config.layer_norm_epsilon)
        self.lm_head = Head(site, embedding, tied=config.tie_word_embeddings)


class NemotronBlock(nn.Module):
    def __init__(self, site: Site, config: Config, kind: str) -> None:
        super().__init__()
        self.norm = RMSNorm(site, config.hidden_size, config.layer_norm_epsilon)
        self.mixer = _mixer(site, config, kind)

    def equations(self) -> Equation:
        return Residual(pre_norm=self.norm, body=self.mixer)


class LatentMixer(nn.Module):
    """Routed experts that work in a narrow latent, beside a shared MLP that does not."""

    def __init__(self, site: Site, config: Config, shape: MoEShape) -> None:
        super().__init__()
        hidden, latent = config.hidden_size, config.moe_latent_size
        self.fc1_latent_proj, self.fc2_latent_proj = Linear(site, hidden, latent), Linear(site, latent, hidden)
        routed = replace(shape, hidden_size=latent, router_size=hidden, shared_width=0, names=Names(block=""))
        self.experts = LatentExperts(site, routed, self.fc1_latent_proj, self.fc2_latent_proj)
        self.shared_experts = GatedMLP(site, hidden, shape.shared_width, activation=shape.gate)

    def equations(self) -> Equation:
        return Parallel(self.experts, self.shared_experts)


class LatentExperts(MoE):
    """Routes by the hidden state. Each rank projects its own term of the sum back, so dispatch is always static."""

    def __init__(self, site: Site, shape: MoEShape, into_latent: Linear, out_of_latent: Linear) -> None:
        super().__init__(site, shape)
        self.spec = replace(self.spec, exchanged_rows=None)
        self._projections = into_latent, out_of_latent  # in a tuple, since they have their names in the mixer

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        return self._projections[1].forward(super().forward(x, batch, norm, None), residual=residual)

    def router_logits(self, x: Tensor, norm: RMSNorm | None) -> tuple[Tensor, Tensor]:
        logits, x = super().router_logits(x, norm)
        return logits, self._projections[0].forward(x)


def _mixer(site: Site, config: Config, kind: str) -> nn.Module:
    match kind:
        case "linear_attention":
            return Mamba2(site, _mamba_shape(config))
        case "full_attention":
            return Attention(site, attention_shape(config, rope=None))
        case "mlp":
            return GatedMLP(site, config.hidden_size, config.intermediate_size, bias=config.mlp_bias, activation=RELU2)
        case "moe":
            require(config, mlp_bias=False)
            shape = replace(experts_of(config), shared_width=config.moe_shared_expert_intermediate_size, gate=RELU2)
            return LatentMixer(site, config, shape) if config.moe_latent_size else MoE(site, shape)
    raise ModelError(f"layers_block_type names {kind!r}, which {config.model_type} models do not have.")


def _mamba_shape(config: Config) -> MambaShape:
    return MambaShape(
        hidden_size=config.hidden_size,
        heads=config.mamba_num_heads,
        head_size=config.mamba_head_dim,
        groups=config.n_groups,
        state_size=config.ssm_state_size,
        taps=config.conv_kernel,
        eps=config.layer_norm_epsilon,
        step_limits=config.time_step_limit,
        bias=config.use_bias,
        convolution_bias=config.use_conv_bias,
    )
