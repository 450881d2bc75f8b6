from itertools import accumulate

import pytest
import torch

from tests.moe.plain import EXPERTS, HIDDEN, ROUTINGS, TOP_K, WIDTH, arguments, plain_moe
from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.ops.experts import grouped_linear
from tokenloom.moe import fused_moe


@pytest.mark.parametrize("dispatcher", ["static", "dynamic", None])
@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_every_routing_mode_matches_a_plain_loop(routing, dispatcher):
    given = arguments(2, 7, **routing)
    torch.testing.assert_close(fused_moe(**given, dispatcher_type=dispatcher), plain_moe(**given))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("tokens", [(0,), (1,), (3, 0, 2)])
def test_any_number_of_tokens_keeps_its_shape(tokens, int8):
    given = arguments(*tokens, int8=int8)
    torch.testing.assert_close(fused_moe(**given), plain_moe(**given))


def test_int8_weights_round_each_token_too():
    given, exact = arguments(9, int8=True), plain_moe(**arguments(9))
    got = fused_moe(**given)
    torch.testing.assert_close(got, plain_moe(**given))
    assert 1e-3 < (got - exact).norm() / exact.norm() < 2e-2


def test_e4m3_weights_come_close_to_their_dequantised_values():
    given = arguments(9, int8=True)
    given |= {name: given[name].to(torch.float8_e4m3fn) for name in ("w13_weight", "w2_weight")}
    plain = {name: given[name].float() * given[f"{name}_scale"][:, None] for name in ("w13_weight", "w2_weight")}
    expected = plain_moe(**arguments(9) | plain)
    assert (fused_moe(**given) - expected).norm() < 2**-4 * expected.norm()


def test_a_custom_router_gets_keywords_and_decides():
    given = arguments(2, 3, renormalize=True, routed_scaling_factor=2.0)

    def the_worst(*, hidden_states, gating_output, topk, renormalize):
        assert (hidden_states.shape, topk, renormalize) == ((6, HIDDEN), TOP_K, True)
        logits, ids = (-gating_output).topk(topk)
        return logits.softmax(-1), ids

    expected = plain_moe(**given | {"router_logits": -given["router_logits"]})
    torch.testing.assert_close(fused_moe(**given, custom_routing_function=the_worst), expected)


def test_group_sizes_may_be_counts_or_running_totals_and_other_rows_are_not_computed():
    x, weight = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    weight, order, counts = weight.view(3, 2, 4), torch.tensor([4, 0, 5, 2, 1, 3]), [2, 0, 3]
    expected = torch.stack([weight[expert] @ row for expert, row in zip([0, 2, 2, 0, 0, 2], x, strict=True)])
    expected[3] = torch.nan
    for sizes, totals in ((counts, False), (list(accumulate(counts)), True)):
        got = grouped_linear(Matrix(x), Matrix(weight), None, order, torch.tensor(sizes), x.dtype, None, totals)
        torch.testing.assert_close(got, expected, equal_nan=True)


def returning(weights, ids):
    return lambda **_: (weights, ids)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("hidden_states", {"hidden_states": torch.zeros(4, HIDDEN, dtype=torch.int32)}),
        ("router_logits", {"router_logits": torch.zeros(5, EXPERTS)}),
        ("num_experts", {"num_experts": EXPERTS + 1}),
        ("top_k", {"top_k": 0}),
        ("top_k", {"top_k": EXPERTS + 1}),
        ("top_k", {"group_count": 5, "k_group": 1}),
        ("group_count", {"group_count": 3}),
        ("k_group", {"group_count": 2, "k_group": 3}),
        ("group_select_mode", {"group_select_mode": 2}),
        ("group_select_mode", {"group_count": 10, "k_group": 5, "group_select_mode": 1}),
        ("routing_method", {"routing_method": "relu"}),
        ("dispatcher_type", {"dispatcher_type": "fast"}),
        ("w13_weight", {"w13_weight": torch.zeros(EXPERTS, HIDDEN, 2 * WIDTH + 1)}),
        ("w13_weight", {"w13_weight": torch.zeros(EXPERTS, 2 * WIDTH, HIDDEN)}),
        ("w13_weight", {"w13_weight": torch.zeros(EXPERTS - 1, HIDDEN, 2 * WIDTH)}),
        ("w2_weight", {"w2_weight": torch.zeros(EXPERTS, HIDDEN, WIDTH)}),
        ("w2_weight", {"w2_weight": torch.zeros(EXPERTS, WIDTH, HIDDEN, dtype=torch.int8)}),
        ("w13_bias", {"w13_bias": torch.zeros(EXPERTS, WIDTH)}),
        ("w2_bias", {"w2_bias": torch.zeros(HIDDEN)}),
        ("w13_weight_scale", {"w13_weight_scale": torch.ones(EXPERTS, 2 * WIDTH)}),
        ("w2_weight_scale", arguments(4, int8=True) | {"w2_weight_scale": None}),
        ("w2_weight_scale", arguments(4, int8=True) | {"w2_weight_scale": torch.ones(EXPERTS, WIDTH)}),
        ("e_score_correction_bias", {"e_score_correction_bias": torch.zeros(3)}),
        ("custom_routing_function", {"custom_routing_function": returning(torch.ones(4, 2), torch.ones(4, 2).int())}),
        ("custom_routing_function", {"custom_routing_function": returning(torch.ones(4, 3), torch.full((4, 3), 10))}),
    ],
)
def test_a_wrong_argument_is_named(name, wrong):
    with pytest.raises(ValueError, match=name):
        fused_moe(**arguments(4) | wrong)
