"""The prefix cache's tier in host memory: its storage, and the copies that a step's plan asks for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.upload import upload
from tokenloom.runner.kv_store import KVStore
from tokenloom.scheduler.step_plan import Copies, StepPlan

_BLOCK_BYTES = 2**30  # torch rounds each pinned allocation up to a power of two
# A page is scattered over many planes, and is gathered on the device to travel as one copy. Each launch of that may
# have to wait until one of the step's kernels frees some SMs, so there should be few.
_STAGED_BYTES = 2**26


class _HostPool:
    """A row of bytes for each page. `parts` are the device's tensors, [planes, pages, bytes], that make up a row."""

    def __init__(self, pages: int, page_bytes: int, device: torch.device) -> None:
        self._device = device
        self._page_bytes = page_bytes
        self._at_once = max(1, _STAGED_BYTES // max(1, page_bytes))
        in_block = max(1, _BLOCK_BYTES // max(1, page_bytes))
        self._blocks = [
            torch.empty(min(in_block, pages - first), page_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
            for first in range(0, pages, in_block)
        ]

    def batches(self, copies: Mapping[int, int]) -> list[dict[int, int]]:
        """As many copies as are staged at once, in the host's order."""
        pairs = sorted(copies.items())
        return [dict(pairs[first : first + self._at_once]) for first in range(0, len(pairs), self._at_once)]

    def store(self, copies: Mapping[int, int], parts: Sequence[Tensor]) -> None:
        for runs, pages in self._runs(copies):
            for run, rows in zip(runs, self._gather(pages, parts).split([len(run) for run in runs]), strict=True):
                run.copy_(rows, non_blocking=True)

    def load(self, copies: Mapping[int, int], parts: Sequence[Tensor]) -> None:
        for runs, pages in self._runs(copies):
            staged = torch.empty(len(pages), self._page_bytes, dtype=torch.uint8, device=self._device)
            for run, rows in zip(runs, staged.split([len(run) for run in runs]), strict=True):
                rows.copy_(run, non_blocking=True)
            columns = staged.split([part[:, 0].numel() for part in parts], 1)
            for (rows, at), own in zip(self._locate(pages, parts), columns, strict=True):
                rows.index_copy_(0, at, own.reshape(len(at), -1))

    def _gather(self, pages: np.ndarray, parts: Sequence[Tensor]) -> Tensor:
        gathered = [rows.index_select(0, at).view(len(pages), -1) for rows, at in self._locate(pages, parts)]
        return gathered[0] if len(gathered) == 1 else torch.cat(gathered, 1)

    def _locate(self, pages: np.ndarray, parts: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each part as [planes * pages, bytes], and its rows of one page after the other."""
        rows = {
            (planes, length): upload((pages[:, None] + length * np.arange(planes)).ravel(), self._device)
            for planes, length in {part.shape[:2] for part in parts}
        }
        return [(part.flatten(0, 1), rows[len(part), part.shape[1]]) for part in parts]

    def _runs(self, copies: Mapping[int, int]) -> Iterator[tuple[list[Tensor], np.ndarray]]:
        """For each batch, the host's rows in runs of neighbours, which travel as one copy; and the device's pages."""
        for batch in self.batches(copies):
            host_pages, pages = np.array(list(batch.items())).T
            blocks, rows = np.divmod(host_pages - 1, len(self._blocks[0]))
            starts = np.flatnonzero((rows == 0) | (np.diff(host_pages, prepend=-1) != 1))
            lengths = np.diff(starts, append=len(rows))
            runs = zip(blocks[starts], rows[starts], lengths, strict=True)
            yield [self._blocks[block][row : row + length] for block, row, length in runs], pages


def loads_behind(loads: Mapping[int, int], stores: Sequence[Mapping[int, int]]) -> list[dict[int, int]]:
    """The loads by how many of these batches of stores must end first: those that read or write their pages."""
    of_host_page = {host_page: count for count, batch in enumerate(stores, 1) for host_page in batch}
    of_page = {page: count for count, batch in enumerate(stores, 1) for page in batch.values()}
    groups: list[dict[int, int]] = [{} for _ in range(len(stores) + 1)]
    for host_page, page in loads.items():
        groups[max(of_host_page.get(host_page, 0), of_page.get(page, 0))][host_page] = page
    return groups


class HostCache:
    """Copies run on a stream of their own, after the step before and beside their own. The next step waits for them.

    Urgent stores have a second stream. Loads follow them batch by batch, so the link carries both at once.
    """

    def __init__(self, kv_store: KVStore, pages: int, states: int, device: torch.device) -> None:
        self._kv_store = kv_store
        self._device = device
        self._pages = _HostPool(pages, kv_store.layout.page_bytes, device)
        self._states = _HostPool(states, kv_store.layout.state_bytes, device)
        self._streams = torch.get_device_module(device)
        self._beside, self._urgent = self._streams.Stream(device), self._streams.Stream(device)
        self._is_copying = False
        # This step's urgent stores in batches, and an event behind each.
        self._stored: dict[_HostPool, tuple[list[dict[int, int]], list[Any]]] = {}

    def begin_step(self, plan: StepPlan) -> None:
        """Before the step's first launch: saves the pages that it will overwrite."""
        main = self._streams.current_stream(self._device)
        if self._is_copying:
            main.wait_stream(self._beside)
        self._is_copying = bool(plan.page_copies or plan.state_copies)
        if not self._is_copying:
            return
        self._beside.wait_stream(main)
        self._urgent.wait_stream(main)
        with self._streams.stream(self._urgent):
            for pool, copies, parts in self._work(plan):
                batches, events = pool.batches(copies.urgent_stores), []
                for batch in batches:
                    pool.store(batch, parts)
                    events.append(self._urgent.record_event())
                self._stored[pool] = batches, events
        main.wait_stream(self._urgent)

    def copy_beside(self, plan: StepPlan) -> None:
        """After the step's launches, since an idle device would wait while the host launches these."""
        if not self._is_copying:
            return
        with self._streams.stream(self._beside):
            for pool, copies, parts in self._work(plan):
                batches, events = self._stored[pool]
                at_once, *later = loads_behind(copies.loads, batches)
                pool.load(at_once, parts)
                for stored, loads in zip(events, later, strict=True):
                    self._beside.wait_event(stored)
                    pool.load(loads, parts)
                pool.store(copies.stores, parts)

    def _work(self, plan: StepPlan) -> list[tuple[_HostPool, Copies, Sequence[Tensor]]]:
        work = [
            (self._pages, plan.page_copies, self._kv_store.page_parts),
            (self._states, plan.state_copies, self._kv_store.state_parts),
        ]
        return [(pool, copies, parts) for pool, copies, parts in work if copies]
