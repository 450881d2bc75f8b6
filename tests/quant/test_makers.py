"""Checkpoints that the makers' own packages write from end to end.

The packages are large and pin versions of their own. Install them apart, and put that folder on PYTHONPATH.
"""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.oracle import SMOLLM2, assert_matches, generate, load, random_model, random_prompts
from tests.quant.integer_writers import SIZES

pytestmark = pytest.mark.opt_in

TEXT = "The capital of France is Paris, and the capital of Italy is"
DENSE = {"vocab_size": 160, "hidden_size": 128, "intermediate_size": 384, "head_dim": 64, "tie_word_embeddings": False}


def assert_runs_as(model, folder, caplog):
    with load(folder) as llm:
        assert_matches(model, generate(llm, random_prompts(20), prompt_logprobs=1, max_tokens=2), 3e-4)
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize("scheme", ["W4A16", "NVFP4A16"])
def test_smollm2_from_llmcompressor(tmp_path, scheme, caplog):
    llmcompressor = pytest.importorskip("llmcompressor")
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights.group_size = min(group.weights.group_size, 64)  # 128 does not divide its width of 576
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    llmcompressor.oneshot(
        model=model, recipe=QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    )
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM2).encode(TEXT)
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    model.save_pretrained(tmp_path, save_compressed=True)
    assert (tmp_path / "model.safetensors").stat().st_size < 320e6  # of 538 MB
    with load(tmp_path, max_model_len=64) as llm:
        [result] = generate(llm, [prompt], prompt_logprobs=5, max_tokens=1)
    for row, entry in zip(expected, [*result.prompt_logprobs[1:], *result.outputs[0].logprobs], strict=True):
        assert max(abs(got.logprob - row[token]) for token, got in entry.items()) < 1e-3
    assert "has no use for" not in caplog.text


@pytest.mark.parametrize(
    ("format", "symmetric"),
    [("auto_round", True), ("auto_round", False), ("auto_gptq", True), ("auto_gptq", False), ("auto_awq", False)],
)
def test_autoround_in_its_own_format_and_as_gptq_and_awq(tmp_path, format, symmetric, caplog):
    auto_round = pytest.importorskip("auto_round")
    model, tokenizer = random_model("qwen3", **DENSE), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    layers = {} if format == "auto_awq" else {"model.layers.0.mlp.down_proj": {"bits": 8}}
    layers["model.layers.1.self_attn.o_proj"] = {"bits": 16}
    rounding = auto_round.AutoRound(
        model,
        tokenizer,
        bits=4,
        group_size=32,
        sym=symmetric,
        iters=0,
        disable_opt_rtn=True,
        amp=False,
        layer_config=layers,
    )
    quantized, _ = rounding.quantize()
    meant = random_model("qwen3", **DENSE)
    weights = {name: quantized.state_dict()[name].clone() for name in meant.state_dict()}
    rounding.save_quantized(str(tmp_path), format=format)
    [file] = tmp_path.rglob("model.safetensors")
    # For some formats it rounds to float16 what it does not quantise.
    meant.load_state_dict(weights | {name: x for name, x in load_file(file).items() if name in weights})
    assert_runs_as(meant, file.parent, caplog)


@pytest.mark.parametrize("family", ["qwen3", "glm4_moe"])
@pytest.mark.parametrize(
    "recipe", ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG", "MXFP8_DEFAULT_CFG", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"]
)
def test_modelopt(tmp_path, recipe, family, caplog):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    model = random_model(family, **DENSE if family == "qwen3" else SIZES)
    plain = copy.deepcopy(model)
    model.config.architectures = [type(model).__name__]
    [prompt] = random_prompts(20)
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(torch.tensor([prompt])))
    export_hf_checkpoint(model, dtype=torch.float32, export_dir=tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")

    def unpacked(name, values):
        """By the package's own dequantisers; its quantised model runs these formats only on a GPU."""
        scale, shape = tensors.get(f"{name}_scale"), values.shape
        if scale is None:
            return values
        if values.dtype == torch.uint8:
            packed = qtensor.NVFP4QTensor(torch.Size([shape[0], 2 * shape[1]]), torch.float32, values)
            return packed.dequantize(scale=scale, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16})
        kind = qtensor.MXFP8QTensor if scale.dtype == torch.uint8 else qtensor.FP8QTensor
        blocks = {"block_sizes": {-1: 128, -2: 128}} if scale.ndim == 4 else {}
        return kind(shape, torch.float32, values).dequantize(
            scale=scale.squeeze(3).squeeze(1) if blocks else scale, **blocks
        )

    plain.save_pretrained(tmp_path / "meant")
    meant = {name: unpacked(name, x).contiguous() for name, x in tensors.items() if "_scale" not in name}
    save_file(meant, tmp_path / "meant" / "model.safetensors", {"format": "pt"})
    assert_runs_as(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "meant"), tmp_path, caplog)
