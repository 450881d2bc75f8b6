"""Tiny transformers models with every parameter randomised, exported by either of torch's exporters."""

import warnings

import torch
import transformers

WIDTHS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
TOKENS = {0: "batch", 1: "tokens"}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def text_inputs(*names):
    mask = torch.ones(2, 10, dtype=torch.long)
    mask[1, 7:] = 0
    inputs = {
        "input_ids": torch.randint(64, (2, 10)),
        "attention_mask": mask,
        "token_type_ids": torch.randint(2, (2, 10)),
        "position_ids": torch.arange(10).repeat(2, 1),
    }
    return {name: (inputs[name], TOKENS) for name in ("input_ids", "attention_mask", *names)}


def bert(attention):
    config = transformers.BertConfig(vocab_size=64, attn_implementation=attention, **WIDTHS)
    return transformers.BertModel(config), text_inputs("token_type_ids")


def gpt2(attention):
    config = transformers.GPT2Config(
        vocab_size=211, n_embd=32, n_layer=2, n_head=4, use_cache=False, attn_implementation=attention
    )
    return transformers.GPT2LMHeadModel(config), text_inputs("position_ids")


def llama(attention):
    config = transformers.LlamaConfig(
        vocab_size=64, num_key_value_heads=2, use_cache=False, attn_implementation=attention, **WIDTHS
    )
    return transformers.LlamaForCausalLM(config), text_inputs("position_ids")


def whisper_encoder(attention):
    config = transformers.WhisperConfig(
        d_model=48,
        encoder_layers=2,
        decoder_layers=1,
        encoder_attention_heads=6,
        encoder_ffn_dim=96,
        num_mel_bins=8,
        max_source_positions=15,
        attn_implementation=attention,
    )
    return transformers.WhisperModel(config).encoder, {"input_features": (torch.randn(2, 8, 30), {0: "batch"})}


def export(family, path, *, dynamo, opset, attention="sdpa"):
    """Writes the model, and returns the inputs that it was exported with."""
    torch.manual_seed(0)
    model, inputs = family(attention)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    if dynamo:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _, axes in inputs.values())
        dynamic = {"dynamic_shapes": (shapes,), "verbose": False}
    else:
        dynamic = {"dynamic_axes": {name: axes for name, (_, axes) in inputs.items()}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            FirstOutput(model, list(inputs)).eval(),
            tuple(tensor for tensor, _ in inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=["y"],
            opset_version=opset,
            dynamo=dynamo,
            **dynamic,
        )
    return {name: tensor.numpy() for name, (tensor, _) in inputs.items()}
