"""Chooses a rank's device, and says what it has to offer."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path
from threading import Thread
from typing import NamedTuple

import psutil
import torch

from tokenloom.core.errors import ConfigError
from tokenloom.parallel.launch import RankInfo


class DeviceShare(NamedTuple):
    """A rank's device, and how many ranks divide its memory."""

    device: torch.device
    ranks: int
    outside_at_start: int | None = None  # with NCCL: what the card held then, outside PyTorch's allocator

    @property
    def is_own_gpu(self) -> bool:
        return self.device.type == "cuda" and self.ranks == 1

    @property
    def free_bytes(self) -> int:
        return free_bytes(self.device) // self.ranks

    @property
    def communicator_bytes(self) -> int:
        """What NCCL has taken so far. It allocates by itself, and for each kind of collective at its first use."""
        if self.outside_at_start is None:
            return 0
        return max(0, _outside_allocator(self.device) - self.outside_at_start)


def _outside_allocator(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device)


def choose_device(asked: str, rank_info: RankInfo) -> torch.device:
    """`cuda` gives each rank of a host its own card. `cuda:N` puts them all on that one."""
    kind, _, index = asked.partition(":")
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if asked not in ("auto", "cuda") and not (kind == "cuda" and index.isdecimal()):
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, not {asked!r}.")
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    needed = int(index) + 1 if index else rank_info.local_size
    if cards < needed:
        noun = "devices" if needed > 1 else "device"
        raise ConfigError(
            f"This needs {needed} CUDA {noun}, and PyTorch {torch.__version__} sees {cards}. "
            "See `tokenloom env`, or use --device cpu."
        )
    return torch.device("cuda", int(index) if index else rank_info.local_rank)


def claim_device(asked: str, rank_info: RankInfo) -> DeviceShare:
    """Chooses this rank's device, makes it the current one, and checks that Triton can build for it."""
    device = choose_device(asked, rank_info)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if problem := missing_build_tool():
            raise ConfigError(problem)
    share = DeviceShare(device, rank_info.local_size if device.type == "cpu" or ":" in asked else 1)
    if share.is_own_gpu and rank_info.world_size > 1:
        return share._replace(outside_at_start=_outside_allocator(device))
    return share


def start_hashing_triton(asked: str, rank_info: RankInfo) -> Thread | None:
    """Triton's first launch waits for a hash of its compiler, some 400 MB. A thread takes it while the model loads."""
    if choose_device(asked, rank_info).type != "cuda" or importlib.util.find_spec("triton") is None:
        return None
    from triton.runtime.cache import triton_key

    thread = Thread(target=triton_key, name="hash-triton", daemon=True)
    thread.start()
    return thread


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    try:  # a container's limit, which psutil does not see
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return free
    return min(free, limit - psutil.Process().memory_info().rss)


def missing_build_tool() -> str | None:
    """Triton builds a small launcher with the C compiler on first use. Says what it would miss, and the remedy."""
    if not any(shutil.which(name) for name in ([os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler, and there is none. Install gcc (apt install gcc), or set CC."
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Triton needs Python.h, which is missing. Install Python's headers (apt install python3-dev)."
    return None
