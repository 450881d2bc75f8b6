from types import SimpleNamespace

import pytest

from tests.lora.adapters import ATTENTION, ENDS, MLP, Tuned, assert_all_differ, save_adapter
from tests.oracle import random_prompts, save_random_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model, and in `tuned` the base model and adapters of mixed ranks and targets."""
    root = tmp_path_factory.mktemp("lora")
    base = save_random_model(root / "base", "llama", attention_bias=True, mlp_bias=True)
    patterns = {"rank_pattern": {"k_proj": 2, r"layers\.1\..*up_proj": 9}, "alpha_pattern": {"o_proj": 1, "k_proj": 3}}
    tuned = [
        Tuned(base, None),
        save_adapter(base, root / "everything", ATTENTION + MLP + ENDS, seed=1, r=16, lora_alpha=16),
        save_adapter(base, root / "classic", ["q_proj", "v_proj"], seed=2, r=1, lora_alpha=2),
        save_adapter(base, root / "patterns", "all-linear", seed=3, use_rslora=True, lora_alpha=2, **patterns),
        save_adapter(base, root / "one-layer", ["up_proj", "o_proj"], seed=4, r=7, layers_to_transform=[1]),
    ]
    assert_all_differ(tuned, random_prompts(9)[0])
    return SimpleNamespace(folder=root / "base", base=base, tuned=tuned)
