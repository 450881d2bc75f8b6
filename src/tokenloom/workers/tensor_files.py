"""How tensors reach ranks in other processes: in a safetensors file, which each rank maps and reads its slices of."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenloom.core.control import Control, WriteFile, WriteTensors
from tokenloom.core.errors import ModelError, one_line


@contextmanager
def sendable(command: Control, folder: Path) -> Iterator[Control]:
    if not isinstance(command, WriteTensors):
        yield command
        return
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    # Copies, since a file cannot hold two names for one memory.
    copies = {name: torch.empty(x.shape, dtype=x.dtype).copy_(x) for name, x in command.tensors.items()}
    with TemporaryDirectory(dir=folder) as own:
        path = Path(own) / "bucket.safetensors"
        try:
            save_file(copies, path)
        except (SafetensorError, OSError, KeyError) as error:
            raise ModelError(f"The tensors could not be written to {folder}: {one_line(error)}") from None
        yield WriteFile(str(path))
