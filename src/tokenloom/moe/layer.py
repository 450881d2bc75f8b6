"""The mixture-of-experts block of a model."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.matrix import Format, Matrix, stored_bytes
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.experts import expected_hits
from tokenloom.kernels.ops.routing import ROUTE, ROUTER_LOGITS, Held, RouteCase, RouterCase
from tokenloom.kernels.registry import TOKEN_BUCKETS, bucket_index
from tokenloom.layers.base import Layer, Site, Slice, StepSize
from tokenloom.layers.lora import LinearLora
from tokenloom.layers.norm import RMSNorm
from tokenloom.moe.bank import Bank
from tokenloom.moe.exchange import exchange, rows_sent
from tokenloom.moe.pipeline import Prepared, Routed
from tokenloom.moe.shape import MoEShape
from tokenloom.parallel.collectives import Communicator
from tokenloom.parallel.layout import cut
from tokenloom.parallel.placement import Call, Group, ModuleKind, ModuleSpec, Partial, Replicate


class MoE(Layer):
    """An MoE layer. The experts are dealt to sets of ranks, and each expert's channels are cut over its set.

    It has no experts until loading, which knows their format, calls `allocate`.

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
        self._site, self.shape, self._routing = site, replace(shape, routing=routing), routing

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
        columns = shape.router_size or shape.hidden_size
        self.router = site.parameter(logits, columns)
        self.router_bias = site.parameter(logits, zeroed=True) if shape.router_bias else None
        self.router_lora: LinearLora | None = None
        self.correction = site.parameter(routing.experts, dtype=torch.float32) if shape.corrected else None
        self._router_case = RouterCase(rows=logits, columns=columns, bias=shape.router_bias, dtype=site.dtype)
        self._logits = site.kernels.bind(ROUTER_LOGITS, self._router_case)
        self._normed_logits = site.kernels.bind(ROUTER_LOGITS, replace(self._router_case, norm=True))
        self._choose = site.kernels.bind(
            ROUTE, RouteCase(routing=routing, held=self._held, corrected=shape.corrected, dtype=site.dtype)
        )

    def allocate(self, routed_format: Format | None, shared_format: Format | None) -> None:
        """Makes the experts' weights. Shared experts get a bank of their own only where their format is another."""
        site, shape, shared = self._site, self.shape, self._routing.shared
        own, none = (Slice(self._routing.experts, experts) for experts in (self._held.experts, range(0)))
        is_joined = not shared or shared_format == routed_format
        self.bank = Bank(site, shape, own, shared if is_joined else 0, self._channels, routed_format)
        self.shared_bank = None if is_joined else Bank(site, shape, none, shared, self._channels, shared_format)
        self.sends_quantized = True  # under dynamic dispatch, at the sizes at which it quantises
        self._tallies: tuple[Tensor, ...] = ()
        if site.count_expert_hits:
            size = len(TOKEN_BUCKETS), self.bank.count + 1
            self._tallies = torch.zeros(size, dtype=torch.int64, device=site.device).unbind()

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        tokens = x.shape[0]
        logits, x = self.router_logits(x, norm)
        routes = self.route(logits, self._held, batch.token_mask)
        tally = self._tallies[bucket_index(tokens)] if self._tallies else None
        return self._serve(self._prepare(x, tokens), routes, residual, tally)

    def exchange(self, x: Tensor, batch: Batch, group: Communicator) -> Tensor:
        tokens, routing = x.shape[0], self._routing
        no_choices = x.new_empty(0, routing.choices)
        routes = Routed(no_choices.float(), no_choices.int())
        if tokens:
            logits, x = self.router_logits(x, None)
            routes = self.route(logits, Held(range(routing.experts)), None)
        rows = self._prepare(x, sum(batch.group_tokens)) if self.sends_quantized else Prepared(Matrix(x))
        return exchange(rows, routes, routing, self._holdings, group, self._serve)

    def quantized_sizes(self) -> list[bool]:
        """Whether it quantises its input, for a token and for each bucket of an expert's share of the tokens."""
        sizes = (1, *(-(-share * self._routing.experts // self._routing.top_k) for share in TOKEN_BUCKETS))
        return [self.bank.quantizes_activations(tokens) for tokens in sizes]

    def router_logits(self, x: Tensor, norm: RMSNorm | None) -> tuple[Tensor, Tensor]:
        """The router's logits, and the experts' input."""
        tokens = x.shape[0]
        if norm is not None and self._normed_logits.is_wanted(tokens):
            logits, x = self._normed_logits[tokens](x, self.router, self.router_bias, norm.weight, norm.eps)
        else:
            logits, x = self._logits[tokens](x if norm is None else norm.forward(x), self.router, self.router_bias)
        return logits if self.router_lora is None else self.router_lora.add(x, logits), x

    def route(self, logits: Tensor, held: Held, token_mask: Tensor | None) -> Routed:
        """Each token's experts, numbered as among `held`, and their weights."""
        return Routed(*self._choose[len(logits)](logits, self._routing, held, self.correction, token_mask))

    def _prepare(self, x: Tensor, all_tokens: int) -> Prepared:
        quantizes = self.shared_bank is None and self.bank.quantizes_activations(all_tokens)
        return self.bank.pipeline.prepare(x, quantizes)

    def _serve(
        self, tokens: Prepared, routes: Routed, residual: Tensor | None = None, tally: Tensor | None = None
    ) -> Tensor:
        total = self.bank.forward(tokens, routes, residual, tally)
        if self.shared_bank is None:
            return total
        return self.shared_bank.forward(tokens, replace(routes, ids=routes.ids - self.bank.count), total)

    def forget_hits(self) -> None:
        """Clears the tallies that steps keep under the option `count_expert_hits`."""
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
        shared = self.shape.shared_width / self.shape.width
        hidden, width, halves = self.shape.hidden_size, len(self._channels), self.shape.gate.halves
        routed_bytes, shared_bytes = (
            stored_bytes(halves * width, hidden, format, self._site.dtype)
            + stored_bytes(hidden, width, format, self._site.dtype)
            for format in (self.bank.experts.up.format, (self.shared_bank or self.bank).experts.up.format)
        )
        pairs = tokens * (routing.top_k * routed / routing.experts + shared / self._held.sets)
        flops, format = 2 * (halves + 1) * pairs * hidden * width, self.bank.experts.up.format
        stored = share * routed * routed_bytes + shared * shared_bytes
        experts = Cost(flops, stored, narrow_flops=flops if format and format.for_inputs else 0.0)
        return experts + ROUTER_LOGITS.cost(replace(self._router_case, tokens=tokens))
