"""Compiles Triton kernels side by side, into Triton's cache on disk, where this process then finds them."""

import importlib
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton

_MOST_PROCESSES = 16  # each imports torch


class Variant(NamedTuple):
    """One specialisation of a kernel."""

    module: str
    name: str
    specialization: str  # Triton's own description of it
    source_hash: str  # in Triton 3.6 it depends on the kernels that a process has met before


@contextmanager
def recording() -> Iterator[list[Variant]]:
    """Inside, a launch of a kernel that this process has not loaded is listed and skipped, so results are garbage."""
    missing: list[Variant] = []

    def note(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        missing.append(Variant(fn.module, fn.name, compile["specialization_data"], fn.jit_function.cache_key))
        return True

    before, triton.knobs.runtime.jit_cache_hook = triton.knobs.runtime.jit_cache_hook, note
    try:
        yield missing
    finally:
        triton.knobs.runtime.jit_cache_hook = before


class CompilerPool:
    """Processes that compile for one GPU. Leaving the `with` block drops the variants that have not begun."""

    def __init__(self, device: torch.device) -> None:
        self.processes = max(1, min(_MOST_PROCESSES, len(os.sched_getaffinity(0)) - 1))
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._pool = ProcessPoolExecutor(self.processes, context, torch.cuda.set_device, (device.index or 0,))
        self._futures: dict[Variant, Future[None]] = {}

    def submit(self, variant: Variant) -> Future[None]:
        if variant not in self._futures:
            self._futures[variant] = self._pool.submit(_compile, variant)
        return self._futures[variant]

    def __enter__(self) -> "CompilerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)


def _compile(variant: Variant) -> None:
    try:
        function = getattr(importlib.import_module(variant.module), variant.name)
        function.hash = variant.source_hash
        function.preload(variant.specialization)
    except Exception as error:
        raise RuntimeError(f"{variant.name} does not compile: {error}") from None  # Triton's errors do not all pickle
