"""Results as files: JSON, with what they were measured on."""

import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch

import tokenloom
from tokenloom.core.errors import TokenloomError

FORMAT_VERSION = 1


def hardware(device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {
        "device": _processor(),
        "cpu_threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        found |= {"device": card.name, "memory_bytes": card.total_memory, "capability": f"{card.major}.{card.minor}"}
    return found


def versions() -> dict[str, str | None]:
    found = {"tokenloom": tokenloom.__version__, "python": platform.python_version(), "cuda": torch.version.cuda}
    for name in ("torch", "triton", "transformers"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = None
    return found


def write_report(path: Path, kind: str, device: torch.device, **content: Any) -> None:
    report = {"format_version": FORMAT_VERSION, "kind": kind, "hardware": hardware(device), "versions": versions()}
    try:
        path.write_text(as_json(report | content) + "\n", encoding="utf-8")
    except OSError as error:
        raise TokenloomError(f"{path} cannot be written: {error.strerror}.") from None


def as_json(content: Any) -> str:
    """Strictly valid: NaN and infinities become null."""
    return json.dumps(json.loads(msgspec.json.encode(content, enc_hook=str)), indent=2, ensure_ascii=False)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
