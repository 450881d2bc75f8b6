"""The model plug-in of docs/adding-a-model.md, as release 0.1.0 printed it. Do not bring it up to date."""

from torch import nn

from tokenloom import modeling as tl


class SquaredReluMLP(nn.Module):
    # It needs whole rows, and gives one term of a sum, since each rank has only some of the channels.
    spec = tl.ModuleSpec(
        kind=tl.ModuleKind.DENSE_MLP,
        input_placement=tl.Replicate(tl.Group.DENSE),
        output_placement=tl.Partial(tl.Group.DENSE),
    )

    def __init__(self, site, config):
        super().__init__()
        channels = site.channels(config.intermediate_size, tl.Group.DENSE)  # this rank reads only these
        self.up_proj = tl.Linear(site, config.hidden_size, channels, bias=config.mlp_bias)
        self.down_proj = tl.Linear(site, channels, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x):
        return self.down_proj(self.up_proj(x).relu().square())


class Block(nn.Module):
    def __init__(self, site, config):
        super().__init__()
        self.input_layernorm = tl.RMSNorm(site, config.hidden_size, config.rms_norm_eps)
        self.self_attn = tl.Attention(site, tl.attention_shape(config))
        self.post_attention_layernorm = tl.RMSNorm(site, config.hidden_size, config.rms_norm_eps)
        self.mlp = SquaredReluMLP(site, config)


def family(site, config):
    return tl.Decoder(site, config, (Block(site, config) for _ in range(config.num_hidden_layers)))
