import gc
import os

# Tests and the ranks that they start share the cores; more threads than cores is many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--opt-in", action="store_true", help="also run tests that download much, run long or need root")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("opt_in") and not config.getoption("--opt-in"):
            item.add_marker(pytest.mark.skip(reason="runs only with --opt-in"))


@pytest.fixture(autouse=True)
def free_the_card():
    """Or each worker would keep what its largest test took."""
    yield
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
