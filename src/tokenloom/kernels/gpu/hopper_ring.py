"""A ring of shared-memory buffers between a producer warp group and two consumers, in Gluon.

A ring is a tuple: its buffers, a barrier for each that says it is full, and one that says it is empty. Each side counts
its own turns, as a uint32.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tokenloom.kernels.gpu.gluon_compat import barrier

Ring: TypeAlias = gl.tuple


@gluon.jit
def new_ring(DTYPE: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Ring:
    """Buffers for 16-bit operands of wgmma."""
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    buffers = gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, COLUMNS], layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    return buffers, full, empty


@gluon.jit
def _stage_and_phase(ring: Ring, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    STAGES: gl.constexpr = ring[0].shape[0]
    return (turn % STAGES).to(gl.int32), (turn // STAGES & 1).to(gl.int32)


@gluon.jit
def wait_empty(ring: Ring, turn: gl.tensor) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    """For the producer: this turn's buffer, once both consumers have released it, and its `full` barrier."""
    buffers, full, empty = ring
    stage, phase = _stage_and_phase(ring, turn)
    mbarrier.wait(empty.index(stage), phase ^ 1)
    return buffers.index(stage), full.index(stage)


@gluon.jit
def publish(full: gl.shared_memory_descriptor) -> None:
    """For the producer: the buffer is full once the asynchronous copies that its threads have begun are done."""
    async_copy.mbarrier_arrive(full)
    barrier()
    mbarrier.arrive(full)


@gluon.jit
def wait_full(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """For a consumer: this turn's buffer, once it is full."""
    buffers, full, _ = ring
    stage, phase = _stage_and_phase(ring, turn)
    mbarrier.wait(full.index(stage), phase)
    return buffers.index(stage)


@gluon.jit
def release(ring: Ring, turn: gl.tensor) -> None:
    """For a consumer that has read this turn's buffer."""
    stage, _ = _stage_and_phase(ring, turn)
    mbarrier.arrive(ring[2].index(stage))
