"""The mixture-of-experts block of a model."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.matrix import stored_bytes
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.experts import expected_hits
from tokenloom.kernels.ops.routing import ROUTE, ROUTER_LOGITS, Held, RouteCase, RouterCase
from tokenloom.kernels.registry import TOKEN_BUCKETS, bucket_index
from tokenloom.layers.base import Layer, Site, Slice, StepSize, Weights
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.storage import is_quantized
from tokenloom.moe.bank import Bank
from tokenloom.moe.exchange import exchange, rows_sent
from tokenloom.moe.pipeline import Prepared, Routed
from tokenloom.moe.shape import MoEShape
from tokenloom.parallel.collectives import Communicator
from tokenloom.parallel.layout import cut
from tokenloom.parallel.placement import Call, Group, ModuleKind, ModuleSpec, Partial, Replicate


class MoE(Layer):
    """The experts are dealt to sets of ranks, and each expert's channels are cut over the ranks of its set.

    `forward` is static dispatch: every rank sees every token, and gives its term of the sum. `exchange` is dynamic.
    """

    def __init__(self, site: Site, shape: MoEShape) -> None:
        super().__init__()
        if shape.width < 1:
            raise ModelError(f"The config's experts are not valid: their width is {shape.width}.")
        shared = -(-shape.shared_width // shape.width)
        routing = replace(shape.routing, shared=shared, shared_gate=shape.shared_gate and shared > 0)
        if problem := routing.problem():
            raise ModelError(f"The config's routing of experts is not valid: {problem}.")
        self._site, self._shape, self._routing = site, replace(shape, routing=routing), routing

        ranks, sets = site.layout.world_size, site.layout.expert_parallel
        self._holdings = [Held(own, at, sets) for at, own in enumerate(cut(routing.experts, sets))]
        self._holdings = [held for held in self._holdings for _ in range(ranks // sets)]
        self._held = self._holdings[site.rank]
        self._channels = Slice(
            shape.width, cut(shape.width, ranks // sets, site.cut_block)[site.rank % (ranks // sets)]
        )
        self.spec = ModuleSpec(
            kind=ModuleKind.MOE,
            input_placement=Replicate(Group.MOE),
            output_placement=Partial(Group.MOE),
            call=Call.FUSED,
            piecewise_safe=True,
            exchanged_rows=rows_sent(routing, sets, ranks),
        )

        logits = routing.experts + routing.shared_gate
        self.router = site.parameter(logits, shape.hidden_size)
        self.router_bias = site.parameter(logits) if shape.router_bias else None
        self.correction = site.parameter(routing.experts, dtype=torch.float32) if shape.corrected else None
        self._router_case = RouterCase(rows=logits, columns=shape.hidden_size, bias=shape.router_bias, dtype=site.dtype)
        self._logits = site.kernels.bind(ROUTER_LOGITS, self._router_case)
        self._normed_logits = site.kernels.bind(ROUTER_LOGITS, replace(self._router_case, norm=True))
        self._choose = site.kernels.bind(
            ROUTE, RouteCase(routing=routing, held=self._held, corrected=shape.corrected, dtype=site.dtype)
        )
        self._quantized: tuple[bool, bool] | None = None
        self._allocate(site.quantization is not None, site.quantization is not None)

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        tokens = x.shape[0]
        if norm is not None and self._normed_logits.is_wanted(tokens):
            logits, x = self._normed_logits[tokens](x, self.router, self.router_bias, norm.weight, norm.eps)
        else:
            logits, x = self._logits[tokens](x if norm is None else norm.forward(x), self.router, self.router_bias)
        routes = Routed(*self._choose[tokens](logits, self._routing, self._held, self.correction, batch.token_mask))
        tally = self._tallies[bucket_index(tokens)] if self._tallies else None
        return self._serve(self._prepare(x, tokens), routes, residual, tally)

    def exchange(self, x: Tensor, batch: Batch, group: Communicator) -> Tensor:
        tokens, routing = x.shape[0], self._routing
        routes = Routed(*(x.new_empty(0, routing.choices, dtype=dtype) for dtype in (torch.float32, torch.int32)))
        if tokens:
            logits, _ = self._logits[tokens](x, self.router, self.router_bias)
            routes = Routed(*self._choose[tokens](logits, routing, Held(range(routing.experts)), self.correction))
        return exchange(self._prepare(x, sum(batch.group_tokens)), routes, self._holdings, group, self._serve)

    def _prepare(self, x: Tensor, all_tokens: int) -> Prepared:
        bank = self._banks[0]
        return bank.pipeline.prepare(x, len(self._banks) == 1 and bank.rounds(all_tokens))

    def _serve(
        self, tokens: Prepared, routes: Routed, residual: Tensor | None = None, tally: Tensor | None = None
    ) -> Tensor:
        first, *others = self._banks
        total = first.pipeline.run(tokens, routes, first.experts, residual, tally)
        for bank in others:
            total = bank.pipeline.run(tokens, replace(routes, ids=routes.ids - len(first.up)), bank.experts, total)
        return total

    def _allocate(self, routed_quantized: bool, shared_quantized: bool) -> None:
        """Shared experts get a bank of their own only where their format is another."""
        site, shared = self._site, self._routing.shared
        quantized = (routed_quantized, shared_quantized if shared else routed_quantized)
        if quantized == self._quantized:
            return
        self._quantized = quantized
        formats = [site.quantization.format if site.quantization and is_so else None for is_so in quantized]
        own, none = (Slice(self._routing.experts, experts) for experts in (self._held.experts, range(0)))
        contents = [(own, shared)] if formats[0] == formats[1] else [(own, 0), (none, shared)]
        self._banks = [
            Bank(site, self._shape, routed, count, self._channels, format)
            for (routed, count), format in zip(contents, formats, strict=False)
        ]
        for name in [name for name in self._parameters if name.startswith("bank")]:
            delattr(self, name)
        for index, bank in enumerate(self._banks):
            for name, parameter in bank.parameters.items():
                self.register_parameter(f"bank{index}_{name}", parameter)
        self._tallies: tuple[Tensor, ...] = ()
        if site.count_expert_hits:
            shape = len(TOKEN_BUCKETS), len(self._banks[0].up) + 1
            self._tallies = torch.zeros(shape, dtype=torch.int64, device=site.device).unbind()

    def _block_name(self, name: str) -> str:
        block = self._shape.names.block
        return name if block is None else f"{name.rpartition('.')[0]}.{block}"

    def settle(self, name: str, weights: Weights | None) -> None:
        block, names = self._block_name(name), self._shape.names
        first, stack = f"{block}.experts.0.{names.one_by_one[0]}", f"{block}.{names.stacked[0]}"
        stored = [key for key in (f"{first}.weight", f"{stack}_blocks") if weights is not None and key in weights]
        shared = f"{block}.{names.shared}.gate_proj"
        self._allocate(
            is_quantized(self._site, weights, first, stored[0] if stored else stack),
            is_quantized(self._site, weights, shared, f"{shared}.weight"),
        )

    def load(self, weights: Weights, name: str) -> None:
        block, names = self._block_name(name), self._shape.names
        experts, hidden = self._routing.experts, self._shape.hidden_size
        router = f"{block}.{names.router}"
        self.router[:experts] = weights.read(f"{router}.weight", experts, hidden, std=hidden**-0.5)
        if self._routing.shared_gate:
            self.router[experts:] = weights.read(f"{block}.{names.shared_gate}.weight", 1, hidden, std=hidden**-0.5)
        if self.router_bias is not None:
            self.router_bias.zero_()[:experts] = weights.read(f"{router}.bias", experts)
        if self.correction is not None:
            self.correction.copy_(weights.read(f"{router}.e_score_correction_bias", experts))
        for bank in self._banks:
            bank.fill(weights, block)

    def forget_hits(self) -> None:
        for tally in self._tallies:
            tally.zero_()

    def share_hit(self, tokens: int) -> float | None:
        """Of this rank's routed experts, the mean share that steps of about that many tokens have read, if known."""
        if not self._tallies:
            return None
        *hits, steps = self._tallies[bucket_index(tokens)].tolist()
        routed = len(self._held.experts)
        return sum(hits[:routed]) / routed / steps if steps * routed else None

    def busiest_share(self, tokens: int) -> float:
        """As `share_hit`, estimated for the set that is chosen most: the mean, and the usual largest deviation."""
        routing, held, sets = self._routing, max(1, len(self._held.experts)), self._held.sets
        hit = expected_hits(routing.experts, routing.top_k, tokens)
        share = hit / routing.experts
        deviation = math.sqrt(held * share * (1 - share) * (1 - 1 / sets))
        return min(held, hit, held * share + deviation * math.sqrt(2 * math.log(sets))) / held

    def cost(self, work: StepSize) -> Cost:
        routing, routed, tokens = self._routing, len(self._held.experts), work.rows
        share = work.share_hit
        if share is None:
            share = expected_hits(routing.experts, routing.top_k, tokens) / routing.experts
        shared = self._shape.shared_width / self._shape.width
        hidden, width = self._shape.hidden_size, len(self._channels)
        routed_bytes, shared_bytes = (
            stored_bytes(2 * width, hidden, format, self._site.dtype)
            + stored_bytes(hidden, width, format, self._site.dtype)
            for format in (self._banks[0].experts.up.format, self._banks[-1].experts.up.format)
        )
        pairs = tokens * (routing.top_k * routed / routing.experts + shared / self._held.sets)
        flops, format = 6 * pairs * hidden * width, self._banks[0].experts.up.format
        stored = share * routed * routed_bytes + shared * shared_bytes
        experts = Cost(flops, stored, narrow_flops=flops if format and format.for_inputs else 0.0)
        return experts + ROUTER_LOGITS.cost(replace(self._router_case, tokens=tokens))
