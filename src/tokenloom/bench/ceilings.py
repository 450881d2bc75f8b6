"""What the device can do at best, measured anew in every run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom.bench.timing import percentile, time_calls
from tokenloom.kernels.matrix import needs_e4m3
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.linear import LINEAR, LinearCase
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.runner.devices import free_bytes


@dataclass(frozen=True)
class Ceilings:
    read_bytes_per_second: float
    flops_per_second: float
    narrow_flops_per_second: float | None = None  # in 8 bits, where the device has such matrix units

    def floor(self, cost: Cost, with_activations: bool = False) -> float:
        """The seconds below which no kernel can do this work."""
        moved = cost.moved_bytes if with_activations else cost.stored_bytes
        narrow_seconds = cost.narrow_flops / (self.narrow_flops_per_second or self.flops_per_second)
        arithmetic = (cost.flops - cost.narrow_flops) / self.flops_per_second + narrow_seconds
        return max(moved / self.read_bytes_per_second, arithmetic)

    def __str__(self) -> str:
        text = f"read {self.read_bytes_per_second / 1e9:,.0f} GB/s, GEMM {self.flops_per_second / 1e12:,.3g} TFLOP/s"
        narrow = self.narrow_flops_per_second
        return text if narrow is None else f"{text} ({narrow / 1e12:,.0f} in 8 bits)"


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """Medians on random data (zeros run faster): a read far larger than any cache, and a large square product."""

    def seconds(call: Callable[[], Any]) -> float:
        return percentile(time_calls([call], device), 0.5)

    on_gpu = device.type == "cuda"
    size = min(2**32 if on_gpu else 2**29, 1 << (free_bytes(device) // 2).bit_length() - 1)
    if on_gpu:
        from tokenloom.kernels.gpu.read_probe import read_all

        block = torch.randn(size // 2, dtype=torch.bfloat16, device=device)
        read = seconds(lambda: read_all(block))
    else:
        block = torch.rand(size // 4).view(-1, 1024)
        read = min(seconds(block.sum), seconds(lambda: block @ block[0]))
    side = 8192 if on_gpu else 1024
    a, b = torch.randn(2, side, side, dtype=dtype, device=device)
    best = Registry(detect_platform(device)).choose(
        LINEAR, LinearCase(tokens=side, rows=side, columns=side, dtype=dtype)
    )
    flops = 2 * side**3
    wide = flops / seconds(lambda: best.kernel.function(a, b))
    return Ceilings(size / read, wide, flops / seconds(_narrow_product(a, b)) if on_gpu else None)


def _narrow_product(a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    if needs_e4m3(detect_platform(a.device)):
        a, b = (x.mul(30).clamp(-127, 127).to(torch.int8) for x in (a, b))
        return lambda: torch._int_mm(a, b.T)
    a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device=a.device)
    return lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
