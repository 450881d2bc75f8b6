"""Tiny drafter checkpoints, and what plain references draft from them."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tests.models import catalog
from tests.models.tiny import FAMILIES
from tests.oracle import random_model, randomize

FOUR_LAYERS = {"num_hidden_layers": 4}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GLM = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "head_dim": 8}
CASES = {
    "ngram": ("llama", {}, "ngram"),
    "ngram, windows": ("qwen2", WINDOWS, "ngram"),
    "ngram, states": (*FAMILIES["qwen3_next"], "ngram"),
    "eagle3, llama": ("llama", {"num_hidden_layers": 6}, "authors"),
    "eagle3, qwen3": ("qwen3", FOUR_LAYERS | {"head_dim": 16}, "speculators"),
    "eagle3, version 3.1 and narrower": ("llama", {"num_hidden_layers": 6}, "3.1"),
    "eagle3, the target's head": ("llama", {"num_hidden_layers": 6}, "headless"),
    "mtp, deepseek": (*FAMILIES["deepseek_v3"], "mtp"),
    "mtp, glm": ("glm4_moe", GLM, "mtp"),
    "mtp, sparse": (*catalog.FAMILIES["deepseek_v32"][:2], "mtp"),
    "mtp, qwen3.5": (*FAMILIES["qwen3_5_moe"], "mtp"),
    "mtp, qwen4": (*catalog.FAMILIES["qwen4_moe"][:2], "mtp"),
    "mtp, qwen4 with n-grams": (*catalog.FAMILIES["qwen4_exp"][:2], "mtp"),
    "mtp, nemotron": (*catalog.FAMILIES["nemotron_latent"][:2], "mtp"),
}


class Eagle3Reference:
    """The paper's layer, written out on whole sequences."""

    HEADS, KV_HEADS, SIZE, WIDTH, THETA, EPS = 4, 2, 8, 40, 300.0, 1e-3

    def __init__(self, target, layout="authors", draft_vocab_size=4):
        self.target, self.layout = target, layout
        hidden, vocab, layers = (
            getattr(target.config, key) for key in ("hidden_size", "vocab_size", "num_hidden_layers")
        )
        tapped, hidden = hidden, 32 if layout == "3.1" else hidden
        draft_vocab_size = vocab if layout == "headless" else draft_vocab_size
        self.inputs_of = [3, 1, 2] if layout == "speculators" else [2, layers // 2, layers - 3]
        queries, keys = self.HEADS * self.SIZE, self.KV_HEADS * self.SIZE
        shapes = {
            "fc": (hidden, 3 * tapped),
            "norm": (hidden,),
            "lm_head": (draft_vocab_size, hidden),
            "L.input_layernorm": (hidden,),
            "L.hidden_norm": (hidden,),
            "L.post_attention_layernorm": (hidden,),
            "L.self_attn.q_proj": (queries, 2 * hidden),
            "L.self_attn.k_proj": (keys, 2 * hidden),
            "L.self_attn.v_proj": (keys, 2 * hidden),
            "L.self_attn.o_proj": (hidden, queries),
            "L.mlp.gate_proj": (self.WIDTH, hidden),
            "L.mlp.up_proj": (self.WIDTH, hidden),
            "L.mlp.down_proj": (hidden, self.WIDTH),
        } | ({"embed_tokens": (vocab, hidden)} if layout in ("speculators", "3.1") else {})
        shapes |= {f"fc_norm.{index}": (tapped,) for index in range(3) if layout == "3.1"}
        generator = torch.Generator().manual_seed(1)
        self.w = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        self.w = {name: w * 1.5 * w.shape[1] ** -0.5 if w.ndim == 2 else 1 + 0.3 * w for name, w in self.w.items()}
        if layout == "headless":
            self.w["lm_head"] = target.lm_head.weight.data
        self.target_ids = torch.randperm(vocab, generator=generator)[:draft_vocab_size].sort().values

    def save(self, folder):
        folder.mkdir()
        config = {
            "model_type": "llama",
            "hidden_size": len(self.w["norm"]),
            "vocab_size": self.target.config.vocab_size,
            "num_hidden_layers": 1,
            "num_attention_heads": self.HEADS,
            "num_key_value_heads": self.KV_HEADS,
            "head_dim": self.SIZE,
            "intermediate_size": self.WIDTH,
            "rope_theta": self.THETA,
            "rms_norm_eps": self.EPS,
            "max_position_embeddings": 16,  # as in the published ones, less than the context
        }
        layer = "layers.0" if self.layout == "speculators" else "midlayer"
        tensors = {f"{name.replace('L', layer)}.weight": w for name, w in self.w.items()}
        tensors["d2t"] = self.target_ids - torch.arange(len(self.target_ids))
        tensors["t2d"] = torch.isin(torch.arange(config["vocab_size"]), self.target_ids)
        if self.layout == "headless":
            tensors = {name: w for name, w in tensors.items() if name not in ("lm_head.weight", "d2t", "t2d")}
        if self.layout == "3.1":
            config |= {"fc_norm": True, "norm_output": True, "target_hidden_size": self.target.config.hidden_size}
        if self.layout == "speculators":
            config = {"transformer_layer_config": config, "norm_before_residual": True}
            config["eagle_aux_hidden_state_layer_ids"] = self.inputs_of
            save_file(tensors, folder / "model.safetensors")
        else:
            torch.save(tensors, folder / "pytorch_model.bin")
        (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(self.target_ids)}))
        return {"method": "eagle3", "model": str(folder)}

    def from_target(self, token_ids):
        states = self.target(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        states = [states[layer][0] for layer in self.inputs_of]
        if self.layout == "3.1":
            states = [F.rms_norm(x, x.shape[-1:], self.w[f"fc_norm.{at}"], self.EPS) for at, x in enumerate(states)]
        return F.linear(torch.cat(states, 1), self.w["fc"])

    def run(self, token_ids, target_hidden):
        def norm(x, name):
            return F.rms_norm(x, x.shape[-1:], self.w[name], self.EPS)

        def heads(x, name, rotates=True):
            x = F.linear(x, self.w[f"L.self_attn.{name}"]).view(len(x), -1, self.SIZE).transpose(0, 1)
            angles = torch.arange(x.shape[1])[:, None] * self.THETA ** -(torch.arange(0, self.SIZE, 2) / self.SIZE)
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
            return torch.cat([turned.real, turned.imag], -1) if rotates else x

        embedded = self.w.get("embed_tokens", self.target.get_input_embeddings().weight)[token_ids]
        normed = norm(target_hidden, "L.hidden_norm")
        x = torch.cat([norm(embedded, "L.input_layernorm"), normed], 1)
        q, k, v = heads(x, "q_proj"), heads(x, "k_proj"), heads(x, "v_proj", rotates=False)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
        x = F.linear(mixed, self.w["L.self_attn.o_proj"]) + (normed if self.layout == "speculators" else target_hidden)
        gate, up = (F.linear(norm(x, "L.post_attention_layernorm"), self.w[f"L.mlp.{n}_proj"]) for n in ("gate", "up"))
        x = x + F.linear(F.silu(gate) * up, self.w["L.mlp.down_proj"])
        return F.linear(norm(x, "norm"), self.w["lm_head"]), norm(x, "norm") if self.layout == "3.1" else x


class MtpReference:
    """transformers' own MTP module."""

    def __init__(self, target):
        from transformers.modeling_layers import MtpModel

        self.target, main = target, copy.deepcopy(target)
        main.config.num_mtp_layers, main.config.mtp_layer_types = 1, ["full_attention"]
        if getattr(main.config, "mlp_only_layers", None):
            main.config.mlp_only_layers = []
        if hasattr(main.config, "index_topk"):
            main.config.mtp_layer_types, main.config.mtp_mlp_layer_types = ["indexed_attention"], ["sparse"]
        self.mtp = MtpModel(main, 1).float().eval()
        norm = type(target.model.norm)
        for name in ("enorm", "hnorm", "post_norm"):  # it would take the class of a delta net's gated norm
            setattr(self.mtp.layers[0], name, norm(target.config.hidden_size, eps=target.config.rms_norm_eps))
        generator = torch.Generator().manual_seed(1)
        for tensor in self.mtp.layers.state_dict().values():
            tensor.normal_(
                *((0.5, 0.3) if tensor.ndim == 1 else (0, 1.5 * tensor.shape[-1] ** -0.5)), generator=generator
            )
        self.target_ids = torch.arange(target.config.vocab_size)

    def save(self, folder):
        """Into the target's checkpoint, under the published names."""
        layer = f"model.layers.{self.target.config.num_hidden_layers}"
        names = [f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", layer, f"{layer}.shared_head.norm"]
        if self.target.config.model_type.startswith("qwen"):
            names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm"]
        parts = [getattr(self.mtp.layers[0], own) for own in ("enorm", "hnorm", "eh_proj", "mtp_block", "post_norm")]
        return add_to_checkpoint(folder, dict(zip(names, parts, strict=True)))

    def from_target(self, token_ids):
        return self.target.model(torch.tensor([token_ids])).last_hidden_state[0]

    def run(self, token_ids, target_hidden):
        positions = torch.arange(1, len(token_ids) + 1)[None]
        if self.target.config.model_type.startswith("qwen3_5"):
            positions = positions.expand(4, 1, -1)  # text, then the three axes of images
        hidden = self.mtp.forward_layer(0, target_hidden[None], positions, None, input_ids=torch.tensor([token_ids]))[0]
        return self.mtp.shared_head(hidden), hidden


def add_to_checkpoint(folder, parts):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, part in parts.items():
        tensors |= part.state_dict(prefix=f"{name}.")
    save_file(tensors, folder / "model.safetensors")
    return {"method": "mtp"}


def input_of(module, run):
    """What the module is given while `run` runs, and the result of that."""
    inputs = []
    hook = module.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    result = run()
    hook.remove()
    return inputs[0], result


class StreamsMtpReference:
    """transformers' own MTP module for Qwen4. The residual streams are taken ahead of each last mix."""

    def __init__(self, target):
        from transformers.modeling_layers import MtpModel

        self.target, main = target, copy.deepcopy(target)
        main.config.num_mtp_layers, main.config.mtp_layer_types = 1, ["indexed_attention"]
        main.model.layers[-1] = next(layer for layer in main.model.layers if hasattr(layer, "self_attn"))
        self.mtp = MtpModel(main, 1).float().eval()
        self.mtp.layers.device = torch.device("cpu")
        randomize(self.mtp.layers, seed=1)
        self.target_ids = torch.arange(target.config.vocab_size)

    def save(self, folder):
        names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "e_proj": "fc_embedding"}
        names |= {"h_proj": "fc_hidden", "mtp_block": "layers.0", "hyper_connection_mixer": "hyper_connection_mixer"}
        return add_to_checkpoint(folder, {f"mtp.{names[own]}": x for own, x in self.mtp.layers[0].named_children()})

    def from_target(self, token_ids):
        model = self.target.model
        return input_of(model.hyper_connection_mixer, lambda: model(torch.tensor([token_ids])))[0]

    def run(self, token_ids, target_hidden):
        positions, ids = torch.arange(1, len(token_ids) + 1).expand(4, 1, -1), torch.tensor([token_ids])
        streams, hidden = input_of(
            self.mtp.layers[0].hyper_connection_mixer,
            lambda: self.mtp.forward_layer(0, target_hidden[None], positions, None, input_ids=ids)[0],
        )
        return self.mtp.shared_head(hidden), streams


class NemotronMtpReference:
    """transformers has none, so its blocks come from a second model, of attention and then experts."""

    def __init__(self, target, settings):
        kinds = {"layers_block_type": ["full_attention", "moe"], "num_hidden_layers": 2}
        self.target, self.blocks = target, random_model("nemotron_h", seed=1, **settings | kinds).model
        size, eps = target.config.hidden_size, target.config.layer_norm_epsilon
        self.join = torch.nn.ModuleDict({name: torch.nn.RMSNorm(size, eps) for name in ("enorm", "hnorm")})
        self.join["eh_proj"], self.join.device = torch.nn.Linear(2 * size, size, bias=False), torch.device("cpu")
        randomize(self.join, seed=2)
        self.target_ids = torch.arange(target.config.vocab_size)

    def save(self, folder):
        parts = {"mtp.layers.0": self.join, "mtp.layers.1.final_layernorm": self.blocks.norm_f}
        return add_to_checkpoint(folder, parts | {"mtp.layers": self.blocks.layers})

    def from_target(self, token_ids):
        return self.target.model(torch.tensor([token_ids])).last_hidden_state[0]

    def run(self, token_ids, target_hidden):
        embedded = self.target.get_input_embeddings().weight[token_ids]
        joined = self.join.eh_proj(torch.cat([self.join.enorm(embedded), self.join.hnorm(target_hidden)], 1))
        hidden = self.blocks(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0]
        return self.target.lm_head(hidden), hidden


@torch.no_grad()
def draft_logits(reference, confirmed, drafts):
    """For the token after the confirmed ones and these earlier drafts."""
    token_ids, target_hidden = confirmed[1:], reference.from_target(confirmed[:-1])
    for draft in drafts:
        token_ids, target_hidden = (
            [*token_ids, draft],
            torch.cat([target_hidden, reference.run(token_ids, target_hidden)[1][-1:]]),
        )
    return reference.run(token_ids, target_hidden)[0][-1]


def save_case(folder, name):
    """A target with so few tokens that random drafts often hold. Returns it, the reference, and the config."""
    model_type, settings, drafter = CASES[name]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    target = random_model(model_type, **({"vocab_size": 6} | settings))
    target.save_pretrained(folder)
    if drafter == "ngram":
        return target, None, {"method": "ngram"}
    if drafter == "mtp":
        if model_type == "nemotron_h":
            reference = NemotronMtpReference(target, settings)
        else:
            reference = (StreamsMtpReference if model_type.startswith("qwen4") else MtpReference)(target)
        return target, reference, reference.save(folder)
    reference = Eagle3Reference(target, drafter)
    return target, reference, reference.save(folder / "drafter")
