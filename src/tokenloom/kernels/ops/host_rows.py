"""A lookup in an embedding table that is too large for the device, and stays in the host's pinned memory."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Random


@dataclass(frozen=True, kw_only=True)
class HostRowsCase(Case):
    lookups: int  # for each token
    width: int


def host_rows(table: Tensor, ids: Tensor) -> Tensor:
    """[tokens, lookups * width] on the device of `ids` [tokens, lookups]. An id outside the table gives zeros."""
    wanted = ids.cpu()
    nearest = wanted.clamp(0, len(table) - 1)
    return table[nearest].masked_fill_((nearest != wanted)[..., None], 0).flatten(1).to(ids.device)


def _inputs(case: HostRowsCase, random: Random) -> Inputs:
    table = random.normal(50, case.width, dtype=case.dtype).cpu()
    ids = random.integers(-10, 60, case.tokens, case.lookups).long()
    return {"table": table.pin_memory() if ids.is_cuda else table, "ids": ids}


def _cost(case: HostRowsCase) -> Cost:
    return Cost(activation_bytes=case.tokens * case.lookups * case.width * case.dtype.itemsize)


HOST_ROWS = Op(
    name="host_rows",
    reference=host_rows,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.host_rows:host_rows")],
    checks=[HostRowsCase(tokens=3, lookups=5, width=160)],
    benchmarks=[HostRowsCase(tokens=tokens, lookups=16, width=160) for tokens in (1, 8192)],
    reference_is_capturable=False,
)
