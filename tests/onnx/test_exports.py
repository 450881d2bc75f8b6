"""Graphs as torch's exporters write them."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.onnx import exports
from tests.onnx.checks import assert_matches, assert_well_formed, measured_flop_shares
from tokenloom.onnx import shard


def assert_shards_well(original, feeds, layers, folder):
    for parallelism in ("CP", "TP"):
        for nb_rank in (2, 4):
            report = shard(original, folder / "out.onnx", nb_rank, parallelism=parallelism)
            assert report.attention_found == report.attention_sharded == layers
            assert report.mlps_sharded == (layers if parallelism == "TP" else 0)
            assert max(measured_flop_shares(original, report.files[0], feeds)) <= 1.5 / nb_rank
            assert_matches(original, report.files[0], feeds)
            assert_well_formed(original, report.files[0])


def cases():
    for family in (exports.bert, exports.gpt2, exports.whisper_encoder, exports.llama):
        for dynamo, opset, attention in (
            (False, 17, "sdpa"),
            (False, 14, "eager"),
            (True, 23, "sdpa"),
            (True, 18, "sdpa"),
        ):
            is_quick = opset == (23 if family is exports.gpt2 else 17)
            yield pytest.param(family, dynamo, opset, attention, marks=() if is_quick else pytest.mark.opt_in)


@pytest.mark.parametrize(("family", "dynamo", "opset", "attention"), list(cases()))
def test_an_exported_model_is_sharded_evenly_and_right(family, dynamo, opset, attention, tmp_path):
    feeds = exports.export(family, tmp_path / "model.onnx", dynamo=dynamo, opset=opset, attention=attention)
    assert_shards_well(tmp_path / "model.onnx", feeds, 2, tmp_path)


@pytest.mark.opt_in
def test_minilm_is_sharded_evenly_and_right(tmp_path):
    ids = np.random.default_rng(0).integers(1000, 30000, (3, 37))
    mask = (np.arange(37) < np.array([[37], [20], [3]])).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    assert_shards_well(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds, 6, tmp_path)
