"""A cold start compiles its kernels side by side. One after the other, they would be most of its time.

A rehearsal of warm-up and capture lists the kernels that this process lacks, and skips their launches. Threads compile
each into Triton's cache on disk as it is listed, and the real warm-up then finds them there.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenloom.kernels.batch import SplitPoint
from tokenloom.kernels.registry import Registry

_UNINITIALIZED = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty}


class Rehearsal:
    """A `GraphCapture` that runs each step once, and keeps no graph."""

    def capture(self, run: Callable[[], Any]) -> Callable[[], Any]:
        result = run()
        return lambda: result

    def capture_piecewise(self, run: Callable[[SplitPoint], Any]) -> Callable[[Any], Any]:
        result = run(lambda call, tensors: None)
        return lambda batch: result


def warm_marker(kernels: Registry, settings: object) -> Path:
    """A file in Triton's cache which says that such an engine has started before. Only time depends on it."""
    choices = [(op.name, case, chosen.choices) for (op, case), chosen in kernels.bound.items()]
    names = [(name, case, [choice.kernel.name for choice in own]) for name, case, own in choices]
    key = repr((triton.__version__, Path(__file__).stat().st_mtime, kernels.platform, names, settings))
    return Path(triton.knobs.cache.dir) / f"tokenloom-warm-{sha256(key.encode()).hexdigest()[:32]}"


@contextmanager
def compiling_side_by_side(device: torch.device) -> Iterator[None]:
    """Inside, kernels that are not loaded yet are compiled and not launched, so results are meaningless."""
    listed: set[tuple[str, str, str]] = set()
    threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "compile")

    def compile_instead(*, fn: Any, key: str, compile: dict[str, Any], **_: object) -> bool:
        if (fn.module, fn.name, key) not in listed:
            listed.add((fn.module, fn.name, key))
            threads.submit(_compile, fn.jit_function, compile, device)  # one that fails, fails again in warm-up
        return True

    with threads, triton.knobs.runtime.scope(), _ZeroFilled():
        triton.knobs.runtime.jit_cache_hook = compile_instead
        yield


def _compile(function: Any, variant: dict[str, Any], device: torch.device) -> None:
    """Triton's passes, ptxas and the C compiler all run without the GIL."""
    options = json.loads(variant["specialization_data"])["options"]
    source = function.ASTSource(function, variant["signature"], variant["constants"], variant["configs"][0])
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel = triton.compile(source, options={name: _tuples(value) for name, value in options.items()})
        _ = kernel.run  # builds its launcher


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


class _ZeroFilled(TorchFunctionMode):
    """The output of a skipped kernel may be used as indices, so it must hold zeros."""

    def __torch_function__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func in _UNINITIALIZED else result
