"""What the kernels share: the card's traits, and programmatic dependent launch (PDL).

Under PDL a kernel starts while those before it still run. Until `wait_for_inputs` it may read only what no kernel of
this step writes (weights, older cache entries, the batch's positions and page tables), and must write nothing. One
program at least must reach that call, or the next kernel could overtake the one before.

A kernel that streams much data straight into registers is up to 10% slower when it overlaps a GEMM, for all of its run.
It seems to keep the GEMM's split of shared memory and L1, in which L1 holds too few loads in flight.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Card(NamedTuple):
    multiprocessors: int
    shared_memory: int  # bytes that one program may take
    generation: int  # the compute capability's first number


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter
        return Card(multiprocessors=4, shared_memory=227 * 1024, generation=0)
    traits: Any = torch.cuda.get_device_properties(device)
    return Card(traits.multi_processor_count, traits.shared_memory_per_block_optin, traits.major)


def pdl_kwargs(device: torch.device, overlaps: bool = True) -> dict[str, Any]:
    """Launch keywords for a kernel that has a `PDL` parameter. Only if it `overlaps` does it start early itself."""
    has_pdl = card_of(device).generation >= 9
    return {"PDL": has_pdl, "launch_pdl": has_pdl and overlaps}


def power_of_two(n: int) -> int:
    """The least that is not below n. Triton's own helper costs microseconds a call."""
    return 1 << (n - 1).bit_length()


def blocks(n: int, size: int) -> int:
    return -(-n // size)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """mask & condition, for a scalar condition. From `&`, Triton 3.9's interpreter makes integers, and refuses them."""
    return tl.where(condition, mask, False)


@triton.jit
def prefetch_sectors(pointers: tl.tensor) -> None:
    """Brings the few bytes around each address into L2."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def prefetch_to_l2(pointers: tl.tensor, size: tl.tensor, wanted: tl.tensor) -> None:
    """Has the copy engine bring `size` bytes into L2, from each address that is wanted. Both are multiples of 16.

    It needs compute capability 9.0, as PDL does.
    """
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r,r", [pointers, size + tl.zeros(wanted.shape, tl.int32), wanted.to(tl.int32)], tl.int32, False, 1,
    )  # fmt: skip
