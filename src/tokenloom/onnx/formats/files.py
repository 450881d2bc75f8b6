"""Reads and writes models and arrays. Weights in external data are mapped when used, and never held."""

import glob
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from tokenloom.core.errors import ConfigError, ModelError, one_line
from tokenloom.onnx.formats.graphs import SMALL_BYTES, label_of, operands, weight_bytes

StrPath = str | os.PathLike[str]
Arrays = dict[str, np.ndarray]

_MOST_INLINE_BYTES = 1_800_000_000  # protobuf stops at 2 GiB
_RANK_FILE = re.compile(r"(?P<stem>.*)_tp(?P<ranks>[1-9]\d*)_rank\d+\.onnx")


@dataclass(frozen=True)
class ModelFile:
    """A loaded model, with its file and its external data files."""

    model: ir.Model
    path: Path
    data_paths: frozenset[Path]


def load_model(path: StrPath, external_data_dir: StrPath | None = None) -> ModelFile:
    """The model with functions inlined, constants as initializers, nodes sorted and none dead."""
    path = Path(path)
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not proto.graph.output or not proto.opset_import:
            raise ModelError(f"{path} is not an ONNX model: it holds no graph.")
        model = ir.serde.deserialize_model(proto)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        raise ModelError(f"{path} is not an ONNX model, or is cut short.") from None
    except ir.serde.SerdeError as error:
        raise ModelError(f"{path} is not a valid ONNX graph: {one_line(_root_cause(error))}") from None
    try:
        if model.functions:
            passes.InlinePass()(model)
        tidy(model)
        _check_complete(model.graph)
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"{path} is not a valid ONNX graph: {one_line(error)}") from None
    folder = path.parent if external_data_dir is None else Path(external_data_dir)
    return ModelFile(model, path, frozenset(_attach_external_data(model, path, folder)))


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _check_complete(graph: ir.Graph) -> None:
    needs = [(label_of(node), operands(node)) for node in graph]
    for user, values in (*needs, ("the outputs", graph.outputs)):
        for value in values:
            if not (value.producer() or value.is_initializer() or value.is_graph_input()):
                raise ValueError(f"nothing makes '{value.name}' for {user}.")
    for name, value in graph.initializers.items():
        if isinstance(value.const_value, ir.serde.TensorProtoTensor):
            try:
                value.const_value.numpy()
            except ValueError:
                raise ValueError(f"the data of '{name}' does not fit its shape, {value.const_value.shape}.") from None


def tidy(model: ir.Model) -> None:
    """Normalises a model in place: constants become initializers, nodes are sorted, and dead ones dropped."""
    graph = model.graph
    if "ai.onnx" in graph.opset_imports:
        graph.opset_imports[""] = graph.opset_imports.pop("ai.onnx")
    # Old exporters list the weights among the inputs, as IR version 3 demanded.
    passes.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 4)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    graph.sort()
    passes.RemoveUnusedNodesPass()(model)


def _attach_external_data(model: ir.Model, path: Path, folder: Path) -> Iterator[Path]:
    # In a Hugging Face cache, the model and its data are both links into one other folder.
    allowed = (folder.resolve(), path.resolve().parent)
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if not isinstance(tensor, ir.ExternalTensor):
                continue
            data = (folder / tensor.location).resolve()
            if not any(data.is_relative_to(root) for root in allowed):
                raise ModelError(
                    f"{path} names external data outside its folder: {tensor.location}. "
                    "Move the data beside the model, or give its folder as --external-data-dir."
                )
            if not data.is_file():
                raise ModelError(
                    f"{path} keeps its weights in {folder / tensor.location}, which is missing. "
                    "Put it there, or give its folder as --external-data-dir."
                )
            if data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
                raise ModelError(f"{folder / tensor.location} is cut short: it ends before '{value.name}' does.")
            # A new ExternalTensor for each use, so that the mapping ends with the array.
            reopen = partial(
                ir.ExternalTensor,
                data,
                tensor.offset,
                tensor.nbytes,
                tensor.dtype,
                shape=tensor.shape,
                name=tensor.name,
            )
            value.const_value = ir.LazyTensor(reopen, tensor.dtype, tensor.shape, name=value.name)
            yield data


def needs_external_data(source: ModelFile) -> bool:
    return bool(source.data_paths) or weight_bytes(source.model.graph) > _MOST_INLINE_BYTES


def save_model(model: ir.Model, path: Path, data_name: str | None) -> None:
    ir.save(model, path, format="protobuf", external_data=data_name, size_threshold_bytes=SMALL_BYTES)


def output_paths(output: Path, nb_rank: int, one_a_rank: bool) -> list[Path]:
    """The files that `shard` writes: `output` itself, or one for each rank."""
    check_writable([output], [])
    if one_a_rank:
        return _rank_paths(output, nb_rank)
    if _RANK_FILE.fullmatch(output.name):
        raise ConfigError(f"{output} would be taken for one rank's file of a TP model. Choose another output.")
    return [output]


def _rank_paths(output: Path, nb_rank: int) -> list[Path]:
    return [output.with_name(f"{output.stem}_tp{nb_rank}_rank{rank}.onnx") for rank in range(nb_rank)]


def find_sharded(sharded: StrPath) -> list[Path]:
    """The one file that all ranks run, or each rank's, given the name that was the output or any rank's file."""
    path = Path(sharded)
    named = [path] if path.exists() else sorted(path.parent.glob(f"{glob.escape(path.stem)}_tp*_rank0.onnx"))
    matches = [match for file in named if (match := _RANK_FILE.fullmatch(file.name))]
    if not matches:
        return [path]
    if len(matches) > 1:
        raise ConfigError(f"{path} was sharded in several ways. Name one of: {', '.join(m[0] for m in matches)}.")
    return _rank_paths(path.with_name(f"{matches[0]['stem']}.onnx"), int(matches[0]["ranks"]))


def check_writable(targets: Iterable[Path], sources: Iterable[StrPath]) -> None:
    """Refuses, before any work is done, a target that is a folder or one of the files being read."""
    sources = [source for source in map(Path, sources) if source.exists()]
    for target in targets:
        if target.is_dir():
            raise ConfigError(f"{target} is a folder. Give the name of the file to write.")
        if target.exists() and any(target.samefile(source) for source in sources):
            raise ConfigError(f"Writing {target} would overwrite an input. Choose another output.")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` only if the block succeeds."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tokenloom-", dir=folder) as scratch:
            yield Path(scratch)
            for file in Path(scratch).iterdir():
                file.replace(folder / file.name)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror or one_line(error)}.") from None


def load_arrays(source: StrPath | Mapping[str, np.ndarray]) -> Arrays:
    if isinstance(source, Mapping):
        return {name: np.asarray(array) for name, array in source.items()}
    try:
        with Path(source).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise ConfigError(f"Cannot read {source}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError):
        raise ConfigError(f"{source} is not an .npz file of plain arrays, or is damaged. Use numpy.savez.") from None


def save_arrays(arrays: Arrays, path: Path) -> None:
    # numpy.savez would add a suffix to the path, and takes an array named "file" for its own argument.
    with staged(path.parent) as scratch, zipfile.ZipFile(scratch / path.name, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
