"""Tables of tuned tiles, one JSON file for each kind of card: those that ship, and the user's own."""

import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.core.errors import ConfigError

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("tables")

Entries = dict[str, dict[str, dict[str, int]]]  # by `Op.table_name`, then by the case's key: the tile's fields


class _Version(msgspec.Struct):
    format_version: int


class _Table(_Version):
    tiles: Entries


def user_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("TOKENLOOM_TILES_DIR") or f"{cache}/tokenloom/tiles").expanduser()


def table_path(folder: Path, card: str) -> Path:
    return folder / f"{re.sub(r'[^A-Za-z0-9]+', '-', card).strip('-')}.json"


def read_table(path: Path) -> Entries:
    """No entries, if there is no such file."""
    remedy = "Delete it, and run `tokenloom kernels tune` again."
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises where the home folder is another user's)
        return {}
    try:
        table: Any = json.loads(path.read_bytes())
        if (version := msgspec.convert(table, _Version).format_version) != FORMAT_VERSION:
            raise ConfigError(f"The tile table {path} has format {version}, and not {FORMAT_VERSION}. {remedy}")
        return msgspec.convert(table, _Table).tiles
    except ConfigError:
        raise
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"The tile table {path} cannot be read: {error}. {remedy}") from error


def tuned_tiles(card: str) -> Entries:
    """The shipped table's entries, with the user's over them."""
    return _merged(*(read_table(table_path(folder, card)) for folder in (SHIPPED, user_folder()))) if card else {}


def update_table(path: Path, entries: Entries, about: dict[str, str]) -> None:
    """Adds to the file, which a reader never sees half written. `about` says what the entries were measured with."""
    kernels = [
        f"  {json.dumps(kernel)}: {{\n"
        + ",\n".join(f"   {json.dumps(key)}: {json.dumps(tile)}" for key, tile in sorted(tiles.items()))
        + "\n  }"
        for kernel, tiles in sorted(_merged(read_table(path), entries).items())
    ]
    header = json.dumps({"format_version": FORMAT_VERSION, **about})[:-1]
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f'{header},\n "tiles": {{\n' + ",\n".join(kernels) + "\n }\n}\n")  # a line for each entry
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"The tile table {path} cannot be written: {error.strerror}.") from error


def _merged(under: Entries, over: Entries) -> Entries:
    return {kernel: under.get(kernel, {}) | over.get(kernel, {}) for kernel in under | over}
