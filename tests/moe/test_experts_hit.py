import pytest
import torch

from tests.moe.tiny import FAMILIES
from tests.oracle import generate, load, random_model, random_prompts
from tokenloom.bench.experts_hit import ExpertsHit
from tokenloom.kernels.batch import Batch
from tokenloom.layers.base import StepSize


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """Its router sends every token to the first two of five experts."""
    folder, model = tmp_path_factory.mktemp("skewed"), random_model("gpt_oss", **FAMILIES["gpt_oss"])
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:2] += 50
    model.save_pretrained(folder)
    with load(folder, count_expert_hits=True) as llm:
        yield llm


def first_layer(llm):
    return llm.session.engine.engine.runner.model.model.layers[0].mlp


def test_the_limit_counts_the_experts_that_were_really_hit(llm):
    layer, expert_bytes, router_bytes = first_layer(llm), 3 * 48 * 72 * 4, 5 * 48 * 4
    cost = ExpertsHit.of(llm.session).count_from_now(layer.cost)
    generate(llm, random_prompts(*[4] * 8))
    for work in (StepSize(8, 1), StepSize(8, 4), StepSize(8, 100)):
        assert cost(work).stored_bytes == pytest.approx(2 * expert_bytes + router_bytes)
        assert layer.cost(work).stored_bytes > 4.9 * expert_bytes


@torch.inference_mode()
def test_padding_hits_no_expert_even_if_it_is_not_a_number(llm):
    layer, x = first_layer(llm), torch.full((4, 48), torch.nan)
    layer.forget_hits()
    assert not layer.forward(x, Batch(x, (), (), [4], torch.zeros(4, dtype=torch.bool)), None, None).any()
    assert layer.share_hit(4) == 0
