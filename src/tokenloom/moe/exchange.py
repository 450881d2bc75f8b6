"""Dynamic dispatch: a token travels only to its experts' ranks, once to each, and one row comes back from each."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.ops.experts import expected_hits
from tokenloom.kernels.ops.routing import NOWHERE, Held, Routing
from tokenloom.moe.pipeline import Prepared, Routed
from tokenloom.parallel.collectives import Communicator


def rows_sent(routing: Routing, sets: int, ranks: int) -> float:
    """For one token, to other ranks and back, if its choices fall evenly."""
    return 2 * min(expected_hits(sets, 1, routing.top_k), _kept_sets(routing, sets)) * (ranks - 1) / sets


def _kept_sets(routing: Routing, sets: int) -> int:
    """The most that a token's groups of experts lie in."""
    return routing.k_group * -(-sets // routing.group_count)


def _share_arriving(routing: Routing, held: Held, sets: int) -> float:
    """Of all tokens, those that choose one of the held experts, if choices fall evenly."""
    elsewhere = routing.experts - max(1, len(held.experts))
    misses = math.comb(elsewhere, routing.top_k) / math.comb(routing.experts, routing.top_k)
    return min(1 - misses, _kept_sets(routing, sets) / sets)


def exchange(
    tokens: Prepared,
    routes: Routed,
    routing: Routing,
    holdings: Sequence[Held],
    group: Communicator,
    serve: Callable[[Prepared, Routed], Tensor],
) -> Tensor:
    """The whole result for this rank's tokens. `routes` has the model's ids, and `holdings` each rank's experts.

    Ranks that hold slices of the same experts all get the token. Shared experts, whose ids follow the others, are
    served by the ranks that hold what this one does. `serve` gives a rank's term for the tokens that reach it.
    """
    device, experts = routes.ids.device, holdings[-1].experts.stop
    table = [[held.experts.start, held.experts.stop, held == holdings[group.rank]] for held in holdings]
    first, stop, is_near = torch.tensor(table, dtype=torch.int32, device=device).T[..., None, None]
    shared = torch.where((routes.ids >= experts) & (is_near > 0), routes.ids - experts + stop - first, NOWHERE)
    local_ids = torch.where((routes.ids >= first) & (routes.ids < stop), routes.ids - first, shared)
    goes = (local_ids != NOWHERE).any(-1)  # [ranks, tokens]

    counts = goes.sum(1)
    sent, received = torch.stack([counts, group.all_to_all(counts, [1] * group.size, [1] * group.size)]).tolist()
    ranks, rows = goes.nonzero().T
    x = tokens.rows
    columns = [x.values, routes.weights] + ([] if x.scales is None else [x.scales])
    parts = [local_ids[ranks, rows], *(column[rows] for column in columns)]
    ids, values, weights, *scales = _send_together(parts, group, sent, received)

    share = _share_arriving(routing, holdings[group.rank], len({held.experts for held in holdings}))
    arrived = Routed(weights, ids, chosen_from=round(len(ids) / share))
    served = serve(Prepared(Matrix(values, scales[0] if scales else None, x.format)), arrived)
    returned = group.all_to_all(served, received, sent)
    total = returned.new_zeros(len(routes.ids), returned.shape[1], dtype=torch.float32)
    # Rank by rank no row repeats, so the sum has one order, also on a GPU.
    for targets, terms in zip(rows.split(sent), returned.split(sent), strict=True):
        total.index_add_(0, targets, terms.float())
    return total.to(returned.dtype)


def _send_together(parts: Sequence[Tensor], group: Communicator, sent: list[int], received: list[int]) -> list[Tensor]:
    """One all-to-all for rows of several dtypes, side by side as bytes."""
    widths = [part.shape[1] * part.element_size() for part in parts]
    as_bytes = [part.flatten().view(torch.uint8).view(-1, width) for part, width in zip(parts, widths, strict=True)]
    arrived = group.all_to_all(torch.cat(as_bytes, 1), sent, received).split(widths, 1)
    results = [part.new_empty(sum(received), part.shape[1]) for part in parts]
    for result, columns in zip(results, arrived, strict=True):
        result.flatten().view(torch.uint8).view(columns.shape).copy_(columns)
    return results
