"""Finds a model's files: a folder, a Hugging Face name or, for dummy weights, a preset."""

import contextlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom.core.errors import ModelError, one_line

logger = logging.getLogger(__name__)

PRESETS = Path(__file__).parent / "presets"
_DESCRIPTIONS = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_IN_SUBFOLDERS = ["*/*.json", "*/*.model"]  # a pattern's * matches slashes too, as in original/params.json
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NO_GGUF = "GGUF is not supported. For 4 bits, take the model's compressed-tensors, AWQ, GPTQ or NVFP4 release."


class WeightFiles(NamedTuple):
    paths: list[Path]
    assigned: dict[str, Path]  # by the index, if there is one: the file that counts for each tensor


def preset_names() -> list[str]:
    return sorted(folder.name for folder in PRESETS.iterdir())


def locate(model: str, revision: str | None = None, *, presets: bool = False) -> Path:
    """The folder with the model's config and tokeniser. With `presets`, a shipped shape stands in for its name."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if model.lower().endswith(".gguf") or "gguf:" in model.lower():
        raise ModelError(f"{model}: {_NO_GGUF}")
    if path.is_file():
        raise ModelError(f"{model} is a file. Name the folder that holds config.json and the safetensors weights.")
    if path.is_absolute() or model.startswith(".") or model.count("/") > 1:
        raise ModelError(f"There is no folder {model}.")
    if presets and revision is None:
        for name in preset_names():
            if path.name.lower() == name.lower():
                return PRESETS / name
    return _download(model, revision)


def weight_files(model: str, revision: str | None = None) -> WeightFiles:
    """The checkpoint's safetensors files, downloaded if need be.

    Saving over a folder leaves earlier files behind. As in transformers, a single file comes before an index.
    """
    folder, is_local = locate(model, revision), Path(model).expanduser().is_dir()
    assigned = _read_index(folder / _INDEX)
    shards = sorted(set(assigned.values()))
    for names in (shards, [_SINGLE]):
        if names and not is_local and not _has_all(folder, shards) and not _has_all(folder, [_SINGLE]):
            folder = _download(model, revision, names)
    if (folder / _SINGLE).exists() and _SINGLE not in shards:
        if _has_all(folder, shards):
            logger.warning("%s holds two saves. %s is loaded, not the files that %s lists.", model, _SINGLE, _INDEX)
        return WeightFiles([folder / _SINGLE], {})
    for name in shards:
        if not (folder / name).exists():
            raise ModelError(f"{folder / name} is missing, though {_INDEX} lists it. Download the model again.")
    paths = [folder / name for name in shards] or sorted(folder.glob("[!.]*.safetensors"))
    if not paths:
        raise ModelError(
            f"{model} has no safetensors weights. Pickled (.bin, .pt) files are not read, and {_NO_GGUF} "
            "--load-format dummy runs on random weights."
        )
    return WeightFiles(paths, {tensor: folder / name for tensor, name in assigned.items()})


def _has_all(folder: Path, names: Sequence[str]) -> bool:
    return bool(names) and all((folder / name).exists() for name in names)


def _read_index(path: Path) -> dict[str, str]:
    files = read_json(path).get("weight_map") if path.exists() else {}
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ModelError(f"{path} is not valid: its weight_map must name a file for each tensor.")
    return files


def first_file(model: str, revision: str | None, names: list[str]) -> Path:
    """The first of these files that the model has, downloaded if need be."""
    folder, is_local = locate(model, revision), Path(model).expanduser().is_dir()
    for name in sorted(names, key=lambda name: not (folder / name).exists()):
        if not is_local and not (folder / name).exists():
            folder = _download(model, revision, [name])
        if (folder / name).exists():
            return folder / name
    raise ModelError(f"{model} has neither {' nor '.join(names)}.")


def read_config(model: str, folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.exists() and ("gguf" in Path(model).name.lower() or any(folder.glob("*.gguf"))):
        raise ModelError(f"{model} has no config.json. {_NO_GGUF}")
    return read_json(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_tagged_float)  # bytes: json detects a BOM or UTF-16
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return content


def _tagged_float(found: dict[str, Any]) -> Any:
    """How transformers writes the floats that JSON lacks."""
    return float(found["__float__"]) if found.get("__float__") in ("Infinity", "-Infinity", "NaN") else found


def _download(model: str, revision: str | None, weights: list[str] | None = None) -> Path:
    """The snapshot's folder, with those weight files, or by default with the config and the tokeniser.

    Where the Hub cannot be asked, a cached snapshot serves if it has what is needed.
    """
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class QuietUnlessSlow(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "delay": 2, "leave": False})

    def fetch(local_files_only: bool = False) -> Path:
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=weights or _DESCRIPTIONS,
            ignore_patterns=None if weights else _IN_SUBFOLDERS,
            local_files_only=local_files_only,
            tqdm_class=QuietUnlessSlow,
        )
        return Path(folder)

    try:
        return fetch()
    except errors.GatedRepoError:
        raise ModelError(f"{model} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{model} has no revision {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"{model} is neither a folder nor a model on Hugging Face. Check the name; for a private model, "
            "run `hf auth login`."
        ) from None
    except Exception as error:  # its HTTP library changes with its version, and a proxy may answer with anything
        needed = weights or ["config.json"]
        partial = getattr(error, "snapshot_path", None)  # the Hub is out of reach, and the cache lacks some files
        if partial is not None and _has_all(Path(partial), needed):
            return Path(partial)
        with contextlib.suppress(OSError):
            if _has_all(cached := fetch(local_files_only=True), needed):
                return cached
        cause = error.__cause__ or error
        reason = "the answer was not the Hub's" if isinstance(cause, json.JSONDecodeError) else one_line(cause)[:300]
        lacking = f"A weight file of {model} is not cached" if weights else f"{model} is not a folder"
        raise ModelError(f"{lacking}, and Hugging Face did not provide it: {reason}") from None
