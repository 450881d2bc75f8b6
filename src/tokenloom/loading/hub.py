"""Finds a model's files: a folder, a Hugging Face name or, for dummy weights, a preset."""

import json
from pathlib import Path
from typing import Any

from tokenloom.core.errors import ModelError

PRESETS = Path(__file__).parent / "presets"
_DESCRIPTIONS = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]


def preset_names() -> list[str]:
    return sorted(folder.name for folder in PRESETS.iterdir())


def locate(model: str, revision: str | None = None, *, presets: bool = False) -> Path:
    """The folder with the model's config and tokeniser. With `presets`, a shipped shape stands in for its name."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise ModelError(f"{model} is a file. Name the folder that holds config.json and the safetensors weights.")
    if path.is_absolute() or model.startswith(".") or model.count("/") > 1:
        raise ModelError(f"There is no folder {model}.")
    if presets and revision is None:
        for name in preset_names():
            if path.name.lower() == name.lower():
                return PRESETS / name
    return _download(model, revision, _DESCRIPTIONS)


def weight_files(model: str, revision: str | None = None) -> list[Path]:
    """The checkpoint's safetensors files, downloaded if need be."""
    folder = locate(model, revision)
    index = folder / "model.safetensors.index.json"
    names = sorted(set(read_json(index).get("weight_map", {}).values())) if index.exists() else ["model.safetensors"]
    is_local = Path(model).expanduser().is_dir()
    if not is_local and not all((folder / name).exists() for name in names):
        folder = _download(model, revision, names)
    files = [folder / name for name in names]
    if not index.exists() and not files[0].exists():
        files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise ModelError(
            f"{model} has no safetensors weights. Pickled (.bin, .pt) and GGUF files are not read; "
            "--load-format dummy runs on random weights."
        )
    for file in files:
        if not file.exists():
            raise ModelError(f"{file} is missing, though {index.name} lists it. Download the model again.")
    return files


def first_file(model: str, revision: str | None, names: list[str]) -> Path:
    """The first of these files that the model has, downloaded if need be."""
    folder, is_local = locate(model, revision), Path(model).expanduser().is_dir()
    for name in names:
        if not is_local and not (folder / name).exists():
            folder = _download(model, revision, [name])
        if (folder / name).exists():
            return folder / name
    raise ModelError(f"{model} has neither {' nor '.join(names)}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # bytes, so that json detects a BOM or UTF-16
    except FileNotFoundError:
        raise ModelError(f"{path.parent} has no {path.name}.") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return content


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    import httpx
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class QuietUnlessSlow(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "delay": 2, "leave": False})

    def fetch(**options: Any) -> Path:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=patterns, tqdm_class=QuietUnlessSlow, **options)
        )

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
    except (OSError, httpx.HTTPError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(f"{model} is not a folder, and Hugging Face did not provide it: {reason}") from None
