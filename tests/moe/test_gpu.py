import pytest
import torch

from tests.gpu_oracle import assert_matches_in_16_bits
from tests.moe.plain import ROUTINGS, arguments, plain_moe
from tests.moe.quantized import save
from tests.moe.tiny import FAMILIES
from tests.oracle import assert_matches, generate, load, random_model, random_prompts, save_random_model
from tokenloom.moe import fused_moe

pytestmark = pytest.mark.gpu

# Every token takes every expert: a choice that rounding flips would swamp the errors that are compared.
WIDE = {"vocab_size": 4099, "max_position_embeddings": 2048, "num_experts_per_tok": 4, "num_key_value_heads": 8}
REAL_WIDTHS = {
    "qwen3_moe": {"hidden_size": 2048, "num_attention_heads": 32, "head_dim": 128, "num_experts": 4},
    "glm4_moe": {"hidden_size": 4096, "num_attention_heads": 96, "head_dim": 128, "n_routed_experts": 4},
    "gpt_oss": {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_local_experts": 4},
}
SMALL_STEPS = {"device": "cuda", "num_gpu_blocks_override": 64, "max_num_seqs": 4, "max_num_batched_tokens": 32}


def on_gpu(given, dtype=torch.float32):
    def moved(name, x):
        is_wide = not x.is_floating_point() or name.endswith(("logits", "scale", "correction_bias"))
        return x.to("cuda", x.dtype if is_wide else dtype)

    return {name: moved(name, x) if isinstance(x, torch.Tensor) else x for name, x in given.items()}


@pytest.mark.parametrize("family", REAL_WIDTHS)
def test_a_family_matches_in_bf16(tmp_path, family):
    assert_matches_in_16_bits(random_model(family, device="cuda", **WIDE | REAL_WIDTHS[family]), tmp_path)


@pytest.mark.parametrize("family", ["glm4_moe", "granitemoe"])
def test_routing_matches_in_float32_under_graphs(tmp_path, family):
    model = save_random_model(tmp_path, family, **FAMILIES[family])
    with load(tmp_path, **SMALL_STEPS) as llm:
        assert llm.session.engine.engine.runner.decode_steps.has_graphs
        for lengths in ((5,), (40, 9, 2)):
            assert_matches(model, generate(llm, random_prompts(*lengths), max_tokens=20))


@pytest.mark.parametrize("name", ["fp8 in blocks", "compressed int8, some modules ignored", "mxfp4"])
def test_a_quantised_checkpoint_matches_its_dequantised_reference_under_graphs(tmp_path, name):
    meant = save(tmp_path, name)
    with load(tmp_path, **SMALL_STEPS) as llm:
        assert llm.session.engine.engine.runner.decode_steps.has_graphs
        for lengths in ((5,), (40, 9, 2)):
            assert_matches(meant, generate(llm, random_prompts(*lengths), max_tokens=20))


def test_two_ranks_that_share_the_card_exchange_their_tokens(tmp_path):
    model = save_random_model(tmp_path, "mixtral", **FAMILIES["mixtral"])
    layout = {"data_parallel_size": 2, "enable_expert_parallel": True, "moe_dispatcher": "dynamic", "device": "cuda:0"}
    with load(tmp_path, **SMALL_STEPS | layout) as llm:
        assert_matches(model, generate(llm, random_prompts(5, 40, 9), prompt_logprobs=1))


def test_fused_moe_matches_a_plain_loop():
    for routing in (*ROUTINGS, {"int8": True}):
        given = arguments(2, 7, **routing)
        for dispatcher in ("static", "dynamic"):
            torch.testing.assert_close(fused_moe(**on_gpu(given), dispatcher_type=dispatcher).cpu(), plain_moe(**given))


def test_fused_moe_replays_in_a_cuda_graph():
    given, other = on_gpu(arguments(9), torch.bfloat16), arguments(9, seed=1)
    fused_moe(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fused_moe(**given)
    given["router_logits"].copy_(other["router_logits"])
    graph.replay()
    expected = plain_moe(**arguments(9) | {"router_logits": other["router_logits"]})
    assert (result.cpu() - expected).norm() < 1e-2 * expected.norm()
