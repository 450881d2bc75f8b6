"""Qwen3-30B-A3B's MoE layer, routing included, against the same layer on torch._grouped_mm; and the activations
against a copy. Needs a GPU."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.bench.timing import percentile, time_calls
from tokenloom.kernels import silu_and_mul, swiglu
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.ops.experts import Experts
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.layers.base import Site
from tokenloom.loading.checkpoint import RandomWeights
from tokenloom.loading.weight_map import load_weights
from tokenloom.moe.layer import MoE
from tokenloom.moe.shape import MoEShape, Routing
from tokenloom.parallel.layout import Layout

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768


def on_grouped_mm(x: Tensor, router: Tensor, experts: Experts) -> Tensor:
    weights, ids = F.linear(x, router).float().softmax(-1).topk(TOP_K)
    by_expert, order = ids.flatten().sort()
    ends = torch.searchsorted(by_expert, torch.arange(1, EXPERTS + 1, device=x.device)).int()
    gate, up = torch._grouped_mm(x[order // TOP_K], experts.up.values.mT, ends).chunk(2, -1)
    y = torch._grouped_mm(F.silu(gate) * up, experts.down.values.mT, ends)
    return (y[order.argsort()].view(-1, TOP_K, HIDDEN) * weights[..., None].to(y.dtype)).sum(1)


def time_activations(device: torch.device, dtype: torch.dtype) -> None:
    x = torch.randn(8192, 24576, device=device, dtype=dtype)
    for name, call, written in (
        ("copy", partial(torch.empty_like(x).copy_, x), 1),
        ("silu_and_mul", partial(silu_and_mul, x), 1 / 2),
        ("silu_and_mul to fp8", partial(silu_and_mul, x, fp8_out=True), (1 + 4 / 128) / 4),
        ("swiglu", partial(swiglu, x), 1 / 2),
    ):
        print(f"{name}: {x.nbytes * (1 + written) / percentile(time_calls([call], device), 0.5) / 1e9:,.0f} GB/s")


@torch.no_grad()
def time_layer(device: torch.device, dtype: torch.dtype) -> None:
    site = Site(Layout(), 0, device, dtype, dtype, Registry(detect_platform(device)), max_positions=1)
    layer = MoE(site, MoEShape(hidden_size=HIDDEN, width=WIDTH, routing=Routing(experts=EXPERTS, top_k=TOP_K)))
    load_weights([("mlp", layer)], None, RandomWeights(device, dtype))
    print(torch.cuda.get_device_name(device))
    for tokens in (1, 32, 256, 8192):
        x = torch.randn(tokens, HIDDEN, device=device, dtype=dtype, generator=torch.Generator(device).manual_seed(0))
        ours = partial(layer.forward, x, Batch(x, (), (), [tokens]), None, None)
        theirs = partial(on_grouped_mm, x, layer.router, layer.bank.experts)
        # The median: with logits in 16 bits, the peer sends a few tokens to other experts.
        difference = ((ours() - theirs()).float().norm(dim=1) / theirs().float().norm(dim=1)).median()
        fast, slow = (1e6 * percentile(time_calls([call], device), 0.5) for call in (ours, theirs))
        print(f"{tokens:5} tokens: {fast:7.1f} µs to {slow:7.1f}, {slow / fast:.2f}×; results differ {difference:.1%}")


if __name__ == "__main__":
    time_layer(torch.device("cuda", 0), torch.bfloat16)
    time_activations(torch.device("cuda", 0), torch.bfloat16)
