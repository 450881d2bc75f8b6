import pytest
import torch
from safetensors.torch import save_file

from tests.moe.quantized import CHECKPOINTS, save
from tokenloom.core.options import engine_options
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.layers.base import Slice
from tokenloom.loading.checkpoint import Checkpoint, map_safetensors
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.loader import load_model
from tokenloom.loading.meta_model import site_for
from tokenloom.models.describe import describe_model

pytestmark = pytest.mark.gpu


def test_slices_of_any_size_reach_the_card_unchanged(tmp_path):
    large = torch.randn(9001, 5003, generator=torch.Generator().manual_seed(0))
    save_file(
        {"large": large, "stack": large[:9000].reshape(2, 4500, -1).clone(), "one": torch.tensor(3.0)}, tmp_path / "w"
    )
    checkpoint = Checkpoint("model", map_safetensors(tmp_path / "w"), torch.device("cuda"))
    for rows, columns in [(range(9001), range(5003)), (range(5, 9000), range(7, 4000)), (range(9), range(0))]:
        moved = checkpoint.read("large", Slice(9001, rows), Slice(5003, columns))
        assert moved.is_cuda
        assert torch.equal(moved.cpu(), large[rows.start : rows.stop, columns.start : columns.stop])
    assert torch.equal(checkpoint.read("stack", 2, 4500, 5003).cpu().flatten(0, 1), large[:9000])
    assert checkpoint.read("one").item() == 3


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_ranks_part_of_a_quantised_checkpoint_is_the_same_on_the_card_as_on_the_cpu(tmp_path, name):
    save(tmp_path, name)
    options = engine_options(tmp_path, dtype="float32", tensor_parallel_size=2)
    description, loaded = describe_model(ConfigFiles(options)), []
    for device in map(torch.device, ("cpu", "cuda")):
        site = site_for(description, options, Registry(detect_platform(device)), device, rank=1)
        parameters = load_model(description, site, options).named_parameters()
        loaded.append({key: value.cpu().float() for key, value in parameters})
    torch.testing.assert_close(*loaded, rtol=0, atol=0)
