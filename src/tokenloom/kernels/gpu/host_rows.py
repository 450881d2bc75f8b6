"""Rows of a table in pinned host memory. The GPU reads them itself, so a CUDA graph can hold the lookup."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.gpu.launch import pdl_kwargs, power_of_two, wait_for_inputs


@triton.jit
def _host_rows(
    table: tl.tensor, ids: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    lookup, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    wanted = tl.load(ids + lookup)
    nearest = tl.minimum(tl.maximum(wanted, 0), ROWS - 1)
    row = tl.load(table + nearest * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + lookup * WIDTH + columns, tl.where(nearest == wanted, row, 0.0), columns < WIDTH)


def host_rows(table: Tensor, ids: Tensor) -> Tensor:
    """A program copies one row."""
    rows, width = table.shape
    out = ids.new_empty(len(ids), ids.shape[1] * width, dtype=table.dtype)
    _host_rows[(ids.numel(),)](
        table, ids.contiguous(), out, ROWS=rows, WIDTH=width, BLOCK=power_of_two(width), num_warps=1,
        **pdl_kwargs(ids.device),
    )  # fmt: skip
    return out
