import pytest

from tests.forked_ranks import forked_ranks  # noqa: F401
from tests.vision.checkpoints import Reference


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """With multi-axis rotary and deepstack."""
    return Reference.saved(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """With pictures that are read both ways."""
    return Reference.saved(tmp_path_factory.mktemp("gemma"), "gemma3")
