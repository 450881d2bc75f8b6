"""A plug-in family with a layer of each block form, and the same model from transformers' own layers."""

from torch import nn
from torch.nn import functional as F

from tokenloom import modeling as tl
from tokenloom.layers.attention import FullNormAttention
from tokenloom.models.decoder import Block

SCALE = 0.4
PARALLEL = ("stablelm", {"use_parallel_residual": True, "partial_rotary_factor": 1.0})
SOURCES = (
    ("olmo2", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    PARALLEL,
    ("llama", {}),
    ("granite", {"residual_multiplier": SCALE, "attention_multiplier": 8**-0.5}),
)


def rms_norm(site, config):
    return tl.RMSNorm(site, config.hidden_size, config.rms_norm_eps)


class InPlaceMLP(nn.Module):
    """Wipes its input, as a module that works in place may."""

    spec = tl.ModuleSpec(input_placement=tl.Replicate(tl.Group.DENSE), output_placement=tl.Partial(tl.Group.DENSE))

    def __init__(self, site, config):
        super().__init__()
        channels = site.channels(config.intermediate_size, tl.Group.DENSE)
        self.gate_proj, self.up_proj = (tl.Linear(site, config.hidden_size, channels) for _ in range(2))
        self.down_proj = tl.Linear(site, channels, config.hidden_size)

    def forward(self, x):
        product = F.silu(self.gate_proj(x)) * self.up_proj(x)
        x.zero_()
        return self.down_proj(product)


class LayerNorm(nn.Module):
    spec = tl.ModuleSpec(kind=tl.ModuleKind.NORM, fusion=tl.Fusion.REDUCE_NORM)

    def __init__(self, site, width):
        super().__init__()
        self.weight, self.bias = site.parameter(width), site.parameter(width)

    def forward(self, x, residual):
        return F.layer_norm(x if residual is None else residual.add_(x), self.weight.shape, self.weight, self.bias)


class PostNormBlock(nn.Module):
    """OLMo 2's layer. Its attention has two stages."""

    def __init__(self, site, config):
        super().__init__()
        self.post_attention_layernorm, self.post_feedforward_layernorm = rms_norm(site, config), rms_norm(site, config)
        self.self_attn = FullNormAttention(site, tl.attention_shape(config), config.rms_norm_eps)
        self.mlp = InPlaceMLP(site, config)

    def equations(self):
        return [
            tl.Residual(body=self.self_attn, post_norm=self.post_attention_layernorm),
            tl.Residual(body=self.mlp, post_norm=self.post_feedforward_layernorm),
        ]


class ParallelBlock(nn.Module):
    """StableLM's layer."""

    def __init__(self, site, config):
        super().__init__()
        self.input_layernorm = LayerNorm(site, config.hidden_size)
        self.self_attn = tl.Attention(site, tl.attention_shape(config))
        self.mlp = InPlaceMLP(site, config)

    def equations(self):
        return tl.Residual(pre_norm=self.input_layernorm, body=tl.Parallel(self.mlp, self.self_attn))


class ShorthandBlock(nn.Module):
    def __init__(self, site, config):
        super().__init__()
        self.input_layernorm = rms_norm(site, config)
        self.self_attn = tl.Attention(site, tl.attention_shape(config))
        self.post_attention_layernorm = rms_norm(site, config)
        self.mlp = tl.GatedMLP(site, config.hidden_size, config.intermediate_size)


class ScaledBlock(ShorthandBlock):
    """Granite's layer."""

    def equations(self):
        return [
            tl.Residual(self.input_layernorm, self.self_attn, scale=SCALE),
            tl.Residual(self.post_attention_layernorm, self.mlp, scale=SCALE),
        ]


def built_in_block(site, config):
    attention = tl.Attention(site, tl.attention_shape(config, qkv_bias=True, output_bias=True))
    return Block(site, config, attention, tl.GatedMLP(site, config.hidden_size, config.intermediate_size, bias=True))


def family(site, config):
    blocks = PostNormBlock, built_in_block, ParallelBlock, ShorthandBlock, ScaledBlock
    return tl.Decoder(site, config, [block(site, config) for block in blocks])


def save(folder, sources=SOURCES):
    """Returns transformers' model. It is saved as a Llama, which the plug-in then takes over."""
    from tests.oracle import random_model

    common = {"num_hidden_layers": len(sources), "rms_norm_eps": 1e-3}
    model = random_model("llama", **common)
    for layer, (model_type, settings) in enumerate(sources):
        model.model.layers[layer] = random_model(model_type, **common, **settings).model.layers[layer]
    model.save_pretrained(folder)
    return model
