"""The front end counts a picture's tokens from its size alone. transformers' processors, given pixels, must agree."""

import random

import msgspec
import pytest
import torch
from PIL import Image

from tests.vision.checkpoints import Reference, noise, toy_tokenizer
from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.options import engine_options
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.media.files import from_image
from tokenloom.media.processor import PictureProcessor
from tokenloom.media.processor_files import read_picture_info
from tokenloom.media.processor_pixels import Preprocessor
from tokenloom.models.tower import Tower
from tokenloom.text.frontend import Frontend

SETTINGS = [
    ("qwen3_5", {}),
    ("qwen3_5", {"min_pixels": 2000, "max_pixels": 9000}),
    ("gemma3", {}),
    (
        "gemma3",
        {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
        | {"pan_and_scan_max_num_crops": 3, "pan_and_scan_min_ratio_to_activate": 1.2},
    ),
    ("gemma4_moe", {}),
    ("gemma4_moe", {"max_soft_tokens": 140}),
    ("mistral3", {}),
    ("mistral3", {"size": {"longest_edge": 27}}),
    ("idefics3", {}),
    ("idefics3", {"size": {"longest_edge": 41}}),
    ("idefics3", {"do_image_splitting": False}),
]


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    made = {}

    def of(family):
        if family not in made:
            reference = Reference.saved(tmp_path_factory.mktemp(family), family)
            options = engine_options(reference.folder)
            info = read_picture_info(reference.folder, ConfigFiles(options).whole, options)
            tokenizer = Frontend(options).tokenizer
            made[family] = reference, PictureProcessor(info, tokenizer), Preprocessor(info, torch.float32)
        return made[family]

    return of


def tower_of(reference):
    tower = Tower("tiny", reference.model.config.to_dict(), 48, torch.float32)
    tower.allocate(torch.device("cpu"))
    tower.load_state_dict(reference.model.state_dict(), strict=False)
    return tower


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize(("family", "kwargs"), SETTINGS)
def test_tokens_and_pixels_are_transformers_at_any_size(parts, family, kwargs):
    reference, processor, preprocess = parts(family)
    draw = random.Random(0)
    for _ in range(25):
        image = noise(draw.randint(10, 130), draw.randint(10, 130))
        prompt = reference.prompt(draw.choice(["the\n{}\n a", "{}", "a {} the", "\n\n{}\n\n"]), image, **kwargs)
        expected, file = reference.inputs(prompt), from_image(image)
        token_ids = toy_tokenizer()(prompt["prompt"]).input_ids
        expanded = processor.expand(token_ids, [file], kwargs)
        assert expanded.token_ids == expected["input_ids"][0].tolist(), image.size
        assert torch.equal(preprocess(file.data, expanded.pictures[0].kwargs)["pixel_values"], expected["pixel_values"])
        assert processor.expand(expanded.token_ids, [file], kwargs) == expanded  # as trainers send them


@pytest.mark.parametrize(
    "family", ["qwen3_5", "qwen2_5_vl", "gemma3", "gemma4_moe", "gemma4_unified", "mistral3", "idefics3"]
)
def test_the_tower_gives_a_thin_picture_as_many_embeddings_as_were_counted(parts, family):
    reference, processor, preprocess = parts(family)
    tower = tower_of(reference)
    for size in [(1, 1), (1, 3), (3, 1), (3, 3), (2, 2), (1, 150), (5000, 1), (3, 999), (700, 2)]:
        file = from_image(Image.new("RGB", size, "teal"))
        token_ids = processor.expand([processor.token_id], [file]).token_ids
        embeddings = tower.encode(preprocess(file.data, {}))
        assert len(embeddings) == token_ids.count(reference.model.config.image_token_id) > 0, size
        assert embeddings.isfinite().all()


def test_a_black_picture_is_not_taken_for_padding(parts):
    reference, processor, preprocess = parts("idefics3")
    tower = tower_of(reference)
    file, kwargs = from_image(Image.new("RGB", (40, 40))), {"do_normalize": False}
    token_ids = processor.expand([processor.token_id], [file], kwargs).token_ids
    assert len(tower.encode(preprocess(file.data, kwargs))) == token_ids.count(processor.token_id)


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"patch_size": 8}, "'patch_size' cannot be set"),
        ({"max_pixels": "many"}, "Expected `int`"),
        ({"min_pixels": 10**6, "max_pixels": 10**7}, "this engine has room for 4096"),
        ({"do_resize": False}, "multiples of 8"),
        ({"image_mean": 10**30}, "image_mean"),
        ({"image_mean": [0.0, 0.0, float("nan")]}, "image_mean"),
    ],
)
def test_bad_processor_settings_are_refused_with_their_cause(parts, kwargs, cause):
    _, processor, _ = parts("qwen3_5")
    with pytest.raises(InvalidRequestError, match=cause):
        processor.expand([processor.token_id], [from_image(noise(30, 30))], kwargs)


def test_settings_that_were_accepted_can_be_sent_to_a_rank(parts):
    _, processor, _ = parts("qwen3_5")
    kwargs = {"image_std": 10**30, "\ud800": None}
    [picture] = processor.expand([processor.token_id], [from_image(noise(30, 30))], kwargs).pictures
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(picture.kwargs)) == {"image_std": 1e30}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl", "gemma3", "gemma4_moe", "mistral3", "idefics3"])
def test_every_tower_takes_the_picture_that_warms_it_up_on_a_gpu(parts, family):
    reference, _, preprocess = parts(family)
    assert len(tower_of(reference).encode(preprocess.for_warm_up())) > 0
