import math

import pytest
import torch

from tokenloom.kernels.ops.logprobs import LOGPROBS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@pytest.fixture(params=["torch", "triton"])
def logprobs(request):
    pytest.importorskip(request.param)
    return LOGPROBS.reference if request.param == "torch" else LOGPROBS.kernels[0].function


@pytest.mark.parametrize("top", [0, 2, 9])
def test_ties_go_to_the_lowest_id_and_share_a_rank(logprobs, top):
    row = [-0.0, 2.0, -math.inf, 0.0, 2.0, -1.0]
    got = logprobs(torch.tensor([row], device=DEVICE), torch.tensor([3], device=DEVICE), top)
    log_total, order = math.log(sum(map(math.exp, row))), [1, 4, 0, 3, 5, 2][:top]
    assert (got.chosen.item(), got.ranks.item()) == (pytest.approx(-log_total), 3)
    assert got.top_ids.tolist() == [order]
    assert got.top_logprobs.tolist() == [pytest.approx([row[token] - log_total for token in order])]


def test_rows_that_are_no_distribution_give_ids_in_the_vocabulary(logprobs):
    logits = torch.zeros(3, 130, device=DEVICE)
    logits[0], logits[1], logits[2, 129] = torch.nan, -torch.inf, torch.nan
    ids = logprobs(logits, torch.full((3,), -1, device=DEVICE), 3).top_ids
    assert ((ids >= 0) & (ids < 130)).all()
