"""OLMo 2 and OLMo 3: each norm comes after its branch, and queries and keys are normed over all heads."""

from torch import nn

from tokenloom.layers.attention import FullNormAttention
from tokenloom.layers.base import Site
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import RMSNorm
from tokenloom.models.decoder import Config, Decoder, attention_shape, require_silu, rope_of, window_of
from tokenloom.parallel.equations import Equation, Residual


def olmo2(site: Site, config: Config) -> Decoder:
    require_silu(config)
    return Decoder(site, config, (OlmoBlock(site, config, layer) for layer in range(config.num_hidden_layers)))


class OlmoBlock(nn.Module):
    """OLMo 3 adds sliding windows, and rotary parameters by layer type."""

    def __init__(self, site: Site, config: Config, layer: int) -> None:
        super().__init__()
        bias, eps = config.attention_bias, config.rms_norm_eps
        window = window_of(config, layer) if config.model_type == "olmo3" else None
        shape = attention_shape(config, rope=rope_of(config, layer), qkv_bias=bias, output_bias=bias, window=window)
        self.self_attn = FullNormAttention(site, shape, eps)
        self.post_attention_layernorm = RMSNorm(site, config.hidden_size, eps)
        self.mlp = GatedMLP(site, config.hidden_size, config.intermediate_size)
        self.post_feedforward_layernorm = RMSNorm(site, config.hidden_size, eps)

    def equations(self) -> Equation:
        return [
            Residual(body=self.self_attn, post_norm=self.post_attention_layernorm),
            Residual(body=self.mlp, post_norm=self.post_feedforward_layernorm),
        ]
