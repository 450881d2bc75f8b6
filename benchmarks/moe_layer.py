"""Qwen3-30B-A3B's MoE layer, routing included, against the same layer on torch._grouped_mm. Needs a GPU."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.bench.timing import percentile, time_calls
from tokenloom.core.batch import Batch
from tokenloom.kernels.ops.experts import Experts
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.layers.base import Site
from tokenloom.models.weights import RandomWeights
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


@torch.no_grad()
def main() -> None:
    device, dtype = torch.device("cuda", 0), torch.bfloat16
    site = Site(Layout(), 0, device, dtype, dtype, Registry(detect_platform(device)), max_positions=1)
    layer = MoE(site, MoEShape(hidden_size=HIDDEN, width=WIDTH, routing=Routing(experts=EXPERTS, top_k=TOP_K)))
    layer.load(RandomWeights(device, dtype), "mlp")
    print(torch.cuda.get_device_name(device))
    for tokens in (1, 32, 256, 8192):
        x = torch.randn(tokens, HIDDEN, device=device, dtype=dtype, generator=torch.Generator(device).manual_seed(0))
        ours = partial(layer.forward, x, Batch(x, (), (), [tokens]), None, None)
        theirs = partial(on_grouped_mm, x, layer.router, layer._banks[0].experts)
        # The median: with logits in 16 bits, the peer sends a few tokens to other experts.
        difference = ((ours() - theirs()).float().norm(dim=1) / theirs().float().norm(dim=1)).median()
        fast, slow = (1e6 * percentile(time_calls([call], device), 0.5) for call in (ours, theirs))
        print(f"{tokens:5} tokens: {fast:7.1f} µs to {slow:7.1f}, {slow / fast:.2f}×; results differ {difference:.1%}")


if __name__ == "__main__":
    main()
