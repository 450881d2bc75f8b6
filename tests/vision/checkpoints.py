"""A tiny checkpoint of each family that sees, with its tokeniser and processor, and what transformers makes of them."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from tests.models import catalog
from tests.models.tiny import EXPERTS, HYBRID
from tests.oracle import TINY, randomize

_ROLES = {"image_token": "<img>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_SOUND = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
_SPECIAL = [
    *("<pad>", *_ROLES.values(), "<|vision_start|>", "<|vision_end|>", "<|video_pad|>", "<|video|>", "[IMG_BREAK]"),
    *("[IMG_END]", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_SOUND.values()),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2, 3)),
]
ID = {token: token_id for token_id, token in enumerate(_SPECIAL)}
VOCAB_SIZE = 288
_TEXT = TINY | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 512}
_NORMALISED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}


def toy_tokenizer():
    """Bytes, and merges that reach across the line breaks that processors add."""
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("Ġ", "Ċ"), ("t", "h"), ("th", "e"), ("Ġ", "a")]
    tokens = [*_SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=_ROLES | _SOUND
    )


@dataclass(frozen=True)
class Family:
    model_type: str
    text: dict
    vision: dict
    whole: dict  # config.json's own settings
    placeholder: str
    image_processor: tuple[str, dict]
    processor: tuple[str, dict] = field(default=("Qwen3VLProcessor", {}))


def _qwen(model_type, text, **vision):
    tower = {"hidden_size": 16, "intermediate_size": 24, "depth": 3, "num_heads": 2, "patch_size": 4}
    ids = {"image_token_id": ID["<img>"], "video_token_id": ID["<|video_pad|>"]}
    ids |= {"vision_start_token_id": ID["<|vision_start|>"], "vision_end_token_id": ID["<|vision_end|>"]}
    pixels = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1600}} | _NORMALISED
    return Family(
        model_type,
        text,
        tower | {"out_hidden_size": TINY["hidden_size"]} | (vision or {"num_position_embeddings": 16}),
        ids,
        "<|vision_start|><img><|vision_end|>",
        ("Qwen2VLImageProcessorPil", pixels),
    )


def _gemma4(model_type, text, vision):
    ids = {"image_token_id": ID["<img>"], "boi_token_id": ID["<boi>"], "eoi_token_id": ID["<eoi>"]}
    pixels = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    return Family(
        model_type,
        text | {"pad_token_id": ID["<pad>"]},
        vision | {"patch_size": 2, "pooling_kernel_size": 2},
        ids,
        "<img>",
        ("Gemma4ImageProcessorPil", pixels),
        ("Gemma4Processor", {"feature_extractor": None}),
    )


def _mistral(text):
    return Family(
        "mistral3",
        text,
        _TOWER | {"image_size": 40},
        {"image_token_index": ID["<img>"], "tie_word_embeddings": False},
        "<img>",
        ("PixtralImageProcessorPil", {"size": {"longest_edge": 40}, "patch_size": 4} | _NORMALISED),
        ("PixtralProcessor", {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<img>"}),
    )


def _smol(model_type, image_processor):
    pixels = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}} | _NORMALISED
    return Family(
        model_type,
        {"model_type": "llama"},
        _TOWER | {"image_size": 16},
        {"image_token_id": ID["<image>"], "pad_token_id": ID["<pad>"]},
        "<image>",
        (image_processor, pixels),
        ("Idefics3Processor", {"image_seq_len": 4}),
    )


def _axes(sections, **rope):
    return {"rope_parameters": catalog.PLAIN | {"mrope_section": sections} | rope}


def _text_of(family):
    return catalog.FAMILIES[family].settings


_HALF_ROTARY = {"head_dim": 24} | _axes([3, 2, 1], partial_rotary_factor=0.5)
_QWEN_4 = _HALF_ROTARY | {"indexer_head_dim": 16}
_DEEPSTACK = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_BOTH_WAYS = {"use_bidirectional_attention": "vision", "sliding_window": 20}
_GEMMA_4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 160}

FAMILIES = {
    "qwen3_5": _qwen("qwen3_5", HYBRID | _HALF_ROTARY),
    "qwen3_5_moe": _qwen("qwen3_5_moe", HYBRID | EXPERTS | _HALF_ROTARY),
    "qwen4": _qwen("qwen4", _text_of("qwen4") | _QWEN_4),
    "qwen4_moe": _qwen("qwen4_moe", _text_of("qwen4_moe") | _QWEN_4),
    "qwen4_exp": _qwen("qwen4_exp", _text_of("qwen4_exp") | _QWEN_4 | {"eos_token_id": VOCAB_SIZE - 1}),
    "qwen3_vl": _qwen("qwen3_vl", {"head_dim": 16, "num_hidden_layers": 3} | _axes([4, 2, 2]), **_DEEPSTACK),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", catalog.EXPERTS | {"head_dim": 16} | _axes([4, 2, 2]), **_DEEPSTACK),
    "qwen2_5_vl": _qwen("qwen2_5_vl", _axes([1, 2, 1]), window_size=16, fullatt_block_indexes=[1]),
    "gemma3": Family(
        "gemma3",
        _text_of("gemma3") | {"pad_token_id": ID["<pad>"]},
        _TOWER | {"image_size": 24, "vision_use_head": False},
        {"mm_tokens_per_image": 9} | {f"{role}_index": ID[token] for role, token in _ROLES.items()},
        "<boi>",
        ("Gemma3ImageProcessorPil", {"size": {"height": 24, "width": 24}} | _NORMALISED),
        ("Gemma3Processor", {"image_seq_length": 9}),
    ),
    "gemma4_moe": _gemma4("gemma4", _text_of("gemma4_moe") | _BOTH_WAYS, _GEMMA_4_TOWER | {"standardize": True}),
    "gemma4_small": _gemma4(
        "gemma4",
        _text_of("gemma4_small") | {"vocab_size_per_layer_input": VOCAB_SIZE},
        _GEMMA_4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4_unified": _gemma4(
        "gemma4_unified",
        _text_of("gemma4_unified") | _BOTH_WAYS,
        {"mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 80},
    ),
    "mistral3": _mistral(_text_of("mistral3")),
    "ministral3": _mistral(_text_of("ministral3") | {"max_position_embeddings": 256}),
    "idefics3": _smol("idefics3", "Idefics3ImageProcessorPil"),
    "smolvlm": _smol("smolvlm", "SmolVLMImageProcessorPil"),
}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def save_processor(folder: Path, family: Family):
    """Returns transformers' processor. It has no part for video or sound, which would need torchvision."""
    (pixels_class, pixels), (name, settings) = family.image_processor, family.processor
    parts = {"image_processor": getattr(transformers, pixels_class)(**pixels), "tokenizer": toy_tokenizer()}
    for part in parts.values():
        part.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings))
    if name == "PixtralProcessor":
        return partial(_pixtral_inputs, side=settings["patch_size"] * settings["spatial_merge_size"], **parts)
    lenient = type(name, (getattr(transformers, name),), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**parts, **settings, **({"video_processor": None} if "Gemma4" in name else {}))


def _pixtral_inputs(text, images, return_tensors, side, image_processor, tokenizer, **kwargs):
    """transformers' own processor cannot be imported without torchvision."""
    pixels = image_processor(images, patch_size=side, return_tensors=return_tensors, **kwargs) if images else {}
    grids = [
        "[IMG_BREAK]".join(["<img>" * int(width // side)] * int(height // side)) + "[IMG_END]"
        for height, width in pixels.get("image_sizes", ())
    ]
    return {**tokenizer(text[0].replace("<img>", "{}").format(*grids), return_tensors=return_tensors), **pixels}


def random_seeing_model(family: Family, device="cpu"):
    if family.model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family.model_type}")
    config = transformers.AutoConfig.for_model(
        family.model_type, text_config=_TEXT | family.text, vision_config=dict(family.vision), **family.whole
    )
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for name, tensor in randomize(model).state_dict().items():
        if name.endswith(("_min", "_max")):  # the bounds of Gemma 4's clipped layers
            tensor.add_(2.5 if name.endswith("_max") else -2.5)
    return model


@dataclass
class Reference:
    """A saved checkpoint, as transformers runs it."""

    folder: Path
    family: Family
    model: Any
    processor: Any

    @classmethod
    def saved(cls, folder, family, **options):
        family = FAMILIES[family] if isinstance(family, str) else family
        model = random_seeing_model(family)
        model.save_pretrained(folder, **options)
        return cls(folder, family, model, save_processor(folder, family))

    def prompt(self, text, *images, **processor_kwargs):
        """For `LLM.generate`. The text has {} for each picture."""
        prompt = {"prompt": text.format(*[self.family.placeholder] * len(images))}
        if images:
            prompt |= {"multi_modal_data": {"image": list(images)}, "mm_processor_kwargs": processor_kwargs}
        return prompt

    def inputs(self, prompt):
        images = prompt.get("multi_modal_data", {}).get("image")
        kwargs = prompt.get("mm_processor_kwargs", {})
        inputs = dict(
            self.processor(text=[prompt["prompt"]], images=images and [images], return_tensors="pt", **kwargs)
        )
        if images and self.family.model_type == "gemma4_unified":
            inputs |= _merged(inputs["pixel_values"], inputs["image_position_ids"], self.family.vision)
        return inputs

    @torch.no_grad()
    def logprobs(self, inputs, reply, model=None):
        """Row i is the distribution of the token after the i-th."""
        model, inputs, more = model or self.model, dict(inputs), torch.tensor([reply], dtype=torch.long)
        del inputs["attention_mask"]
        for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], more if name == "input_ids" else 0 * more], 1)
        inputs = {
            name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()
        }
        return model(**inputs).logits[0].float().log_softmax(-1).cpu()

    def assert_matches(self, prompts, results, tolerance=2e-4):
        """The prompts' tokens are transformers', every logprob is the model's, and every token is its likeliest."""
        for prompt, result in zip(prompts, results, strict=True):
            inputs, [output] = self.inputs(prompt), result.outputs
            assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
            expected = self.logprobs(inputs, output.token_ids)
            for position, entry in scored_positions(result):
                for token_id, got in entry.items():
                    assert abs(got.logprob - expected[position, token_id]) < tolerance, (position, token_id)
            for position, token_id in enumerate(output.token_ids, len(result.prompt_token_ids) - 1):
                assert expected[position, len(ID) :].max() - expected[position, token_id] < tolerance


def scored_positions(result):
    [output] = result.outputs
    assert len(output.logprobs) == len(output.token_ids) > 0
    yield from enumerate((result.prompt_logprobs or [])[1:])
    yield from enumerate(output.logprobs, len(result.prompt_token_ids) - 1)


def _merged(patches, positions, vision):
    """What Gemma 4 Unified's processor, which needs torchvision, gives: each token's square of pixels as one patch."""
    side, merged = vision["patch_size"], vision["pooling_kernel_size"]
    tokens, square = patches.shape[1] // merged**2, side * merged
    pixels, places = torch.zeros(len(patches), tokens, square, square, 3), torch.full((len(patches), tokens, 2), -1)
    for picture, (own_patches, own_positions) in enumerate(zip(patches, positions.tolist(), strict=True)):
        columns = max(x for x, _ in own_positions) // merged + 1
        for patch, (x, y) in zip(own_patches, own_positions, strict=True):
            if x >= 0:
                token, top, left = y // merged * columns + x // merged, y % merged * side, x % merged * side
                pixels[picture, token, top : top + side, left : left + side] = patch.view(side, side, 3)
                places[picture, token] = torch.tensor([x // merged, y // merged])
    return {"pixel_values": pixels.flatten(2), "image_position_ids": places}
