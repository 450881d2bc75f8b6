import pytest
import torch

from tests.moe.tiny import FAMILIES
from tests.oracle import assert_matches, generate, load, random_model, random_prompts
from tokenloom.loading.checkpoint import Checkpoint
from tokenloom.loading.weight_map import WeightMap


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_tensors_in_memory_replace_a_loaded_models_weights_in_place(tmp_path, family):
    first, second = (random_model(family, seed, **FAMILIES[family] | {"swiglu_limit": 7.0}) for seed in (0, 1))
    first.save_pretrained(tmp_path)
    tensors = {name: tensor.detach for name, tensor in second.state_dict().items()} | {"extra": torch.ones(1).detach}
    with load(tmp_path) as llm:
        model = llm.session.engine.engine.runner.model
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        weight_map = WeightMap(list(model.named_modules()), None, Checkpoint("second", tensors, torch.device("cpu")))
        with torch.inference_mode():
            weight_map.load()
        assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
        assert weight_map.unused() == ["extra"]
        assert_matches(second, generate(llm, random_prompts(12), prompt_logprobs=1, max_tokens=2))
