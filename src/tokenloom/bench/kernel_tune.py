"""Searches for each case's fastest tile on this GPU."""

import time
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tokenloom.bench.kernel_check import Expectation, arguments_of
from tokenloom.bench.neighbours import Call, Neighbours
from tokenloom.bench.timing import GraphTimer, copies_for
from tokenloom.kernels.op import Case, Kernel, Op, Random, Tile
from tokenloom.kernels.registry import Registry, bucket_index
from tokenloom.kernels.tiles.table import Entries, update_table

_LOOKAHEAD = 16  # searches whose tiles compile while an earlier one is timed
_FINALISTS = 3  # are timed again, for longer
_WORTH_A_CHANGE = 0.99  # of the present tile's time; less gain than that is noise


@dataclass(frozen=True)
class Search:
    """A case, and its kernel with the tile that it gets now."""

    op: Op[Any]
    kernel: Kernel[Any]
    case: Case
    key: str
    tiles: Sequence[Tile]  # the present one first


@dataclass(frozen=True)
class Tuned:
    search: Search
    best: Tile | None  # None if no tile was right
    seconds: dict[Tile, float]  # of the tiles that were right
    failures: dict[Tile, str]  # why the others were not timed

    def as_json(self) -> dict[str, Any]:
        search = self.search
        tiles = [
            {"tile": tile._asdict(), "seconds": self.seconds.get(tile), "failure": self.failures.get(tile)}
            for tile in search.tiles
        ]
        best = None if self.best is None else self.best._asdict()
        return {"op": search.op.name, "kernel": search.kernel.name, "shape": search.key, "best": best, "tiles": tiles}


def plan_searches(shapes: Iterable[tuple[Op[Any], Case, Container[int]]], registry: Registry) -> list[Search]:
    """One search for each entry of a table that the shapes would look up in their buckets; the fewest tokens first."""
    searches: dict[tuple[str, str], Search] = {}
    for op, shape, buckets in shapes:
        for tiling in dict.fromkeys(kernel.tiling for kernel in registry.kernels(op) if kernel.tiling):
            for case in (case for case in tiling.workloads(shape) if bucket_index(case.tokens) in buckets):
                kernel, key = registry.choose(op, case).kernel, tiling.key(case)
                if kernel.tiling is tiling and (op.table_name(kernel), key) not in searches:
                    tiles = [
                        kernel.tile,
                        tiling.rule(registry.platform, case),
                        *tiling.candidates(registry.platform, case),
                    ]
                    searches[op.table_name(kernel), key] = Search(op, kernel, case, key, list(dict.fromkeys(tiles)))
    return sorted((search for search in searches.values() if len(search.tiles) > 1), key=lambda s: s.case.tokens)


def tune_into_table(searches: Sequence[Search], device: torch.device, seconds: float, path: Path) -> list[Tuned]:
    """The table is checked before the search, and keeps what was found even if that is interrupted."""
    about = {"card": torch.cuda.get_device_name(device), "triton": version("triton")}
    update_table(path, {}, about)
    entries: Entries = {}
    results = []
    try:
        with torch.cuda.device(device):
            for tuned in tune(searches, device, seconds):
                results.append(tuned)
                if tuned.best is not None:
                    search = tuned.search
                    entries.setdefault(search.op.table_name(search.kernel), {})[search.key] = tuned.best._asdict()
    finally:
        update_table(path, entries, about)
    return results


def tune(searches: Sequence[Search], device: torch.device, seconds: float) -> Iterator[Tuned]:
    """The searches that end in time, in order. Other processes compile the next ones' tiles while one is timed."""
    from tokenloom.kernels.gpu.precompile import CompilerPool, recording

    deadline, timer = time.monotonic() + seconds, GraphTimer(device)
    waiting, neighbours = deque(searches), Neighbours(device)
    compiling: deque[tuple[Search, dict[Tile, list[Future[None]]]]] = deque()

    def submit(search: Search) -> None:
        arguments, futures = arguments_of(search.op, search.op.inputs(search.case, Random(device))), {}
        for tile in search.tiles:
            with recording() as missing:
                replace(search.kernel, tile=tile).function(*arguments)
            futures[tile] = [pool.submit(variant) for variant in missing]
        compiling.append((search, futures))

    def backlog() -> int:
        return len({f for _, futures in compiling for own in futures.values() for f in own if not f.done()})

    with CompilerPool(device) as pool:
        while (waiting or compiling) and time.monotonic() < deadline:
            if waiting and backlog() < 2 * pool.processes and len(compiling) < _LOOKAHEAD:
                submit(waiting.popleft())
                continue
            search, futures = compiling.popleft()
            if wait([future for own in futures.values() for future in own], deadline - time.monotonic()).not_done:
                return
            broken = {tile: str(f.exception()) for tile, own in futures.items() for f in own if f.exception()}
            yield race(search, broken, timer, neighbours)


def race(search: Search, broken: dict[Tile, str], timer: GraphTimer, neighbours: Neighbours) -> Tuned:
    """Checks every tile that compiled against the reference, and times what those that are right add to a step."""
    from triton.runtime.errors import OutOfResources

    op, case, failures = search.op, search.case, dict(broken)
    expectation = Expectation(op, case, timer.device)
    arguments = arguments_of(op, expectation.inputs)
    copies = [tree_map_only(Tensor, Tensor.clone, arguments) for _ in range(copies_for(op.cost(case)))]
    others = [neighbours.of(case, turn) for turn in range(len(copies))]

    def median(turns: Sequence[Sequence[Call]], samples: int) -> float:
        replay = timer.capture([call for calls in turns for call in calls])
        return sorted(replay() for _ in range(samples))[samples // 2] / len(turns)

    def seconds_of(tile: Tile, samples: int) -> float:
        function = replace(search.kernel, tile=tile).function
        own: list[Call] = [partial(function, *copy) for copy in copies]
        return median([[*calls, call] for calls, call in zip(others, own, strict=True)], samples) - without

    without = median(others, samples=9) if others[0] else 0.0
    seconds = {}
    for tile in (tile for tile in search.tiles if tile not in broken):
        try:
            if expectation.is_met_by(replace(search.kernel, tile=tile)):
                seconds[tile] = seconds_of(tile, samples=3)
            else:
                failures[tile] = "its result is wrong"
        except OutOfResources as error:
            failures[tile] = str(error)
    present = search.tiles[0]
    finalists = {*sorted(seconds, key=seconds.__getitem__)[:_FINALISTS], present} & seconds.keys()
    seconds |= {tile: seconds_of(tile, samples=9) for tile in finalists}
    best = min(finalists, key=lambda tile: seconds[tile] * (_WORTH_A_CHANGE if tile == present else 1), default=None)
    return Tuned(search, best, seconds, failures)
