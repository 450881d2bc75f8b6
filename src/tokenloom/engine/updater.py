"""Obeys the commands of a weight update, and knows whether the weights are one whole model."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from tokenloom.core.control import (
    AbandonUpdate,
    CloseUpdate,
    ExpectWeights,
    JoinTrainer,
    OpenUpdate,
    ReceiveWeights,
    TensorHeader,
    UpdateCommand,
    UpdateScope,
    WriteFile,
    WriteFolder,
    WriteTensors,
)
from tokenloom.core.errors import InvalidRequestError, ModelError, one_line
from tokenloom.engine.together import together
from tokenloom.engine.trainer_link import TrainerLink
from tokenloom.engine.weights import EngineWeights
from tokenloom.loading.checkpoint import map_safetensors
from tokenloom.loading.weight_update import WeightUpdate, Written
from tokenloom.parallel.collectives import Communicator

_MOST_ELEMENTS = 2**38
_QUANTIZED_TENSORS = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_PARTIAL = "If the others are meant to stay as they are, say partial=True."


class Updater:
    """An update comes in one call or in several. It is complete once every rank has had all of its tensors.

    A call that repeats a tensor of an earlier one begins a new update. So does any call after one that failed or was
    partial. Calls without a repeat may add to a complete update, as those of a tower do.
    """

    def __init__(self, weights: EngineWeights, trainer: TrainerLink, ranks: Communicator) -> None:
        self.is_under_way = False
        self.version = 0  # the number of updates that were completed
        self._weights, self._trainer, self._ranks = weights, trainer, ranks
        self._scope: UpdateScope | None = None  # of the open call
        self._update: WeightUpdate | None = None
        self._is_mixed, self._fault, self._began_whole = False, "", True
        self._unsettled: set[Written] = set()  # since the weights were last one whole model
        self._completed: set[str] = set()  # announced by the time that the update was last complete
        self._earlier: set[str] = set()  # in its calls since then
        self._announced: set[str] = set()  # in this one
        self._arrived: set[str] = set()
        self._undecided: set[str] = set()  # no rank has a use for them yet

    def obey(self, command: UpdateCommand) -> None:
        match command:
            case OpenUpdate(scope):
                self._open(scope)
            case JoinTrainer():
                with together(self._ranks):
                    self._trainer.join(command)
            case AbandonUpdate(reason):
                self.abandon(reason)
            case _ if self._scope is None:
                raise InvalidRequestError("No update is open: it was never started, or it has failed or timed out.")
            case _:
                with self._abandoning():
                    self._go_on(command)

    @property
    def fault(self) -> str | None:
        """Why the weights are not one whole model."""
        return self._fault if self._is_mixed else None

    def abandon(self, reason: str) -> None:
        if self.is_under_way:
            self._fault = f"An update broke off, and the weights are not one whole model. {reason}"
        self._scope, self._update, self.is_under_way = None, None, False

    def discard_weights(self) -> list[Tensor]:
        """The tensors whose content may be dropped. Nothing is served until an update has replaced them."""
        tensors = self._weights.new_update().replaced_tensors()
        self._update, self._is_mixed, self._fault = None, True, "Sleep at level 2 has dropped the weights."
        return tensors

    @contextmanager
    def _abandoning(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abandon(one_line(error))
            raise

    def _open(self, scope: UpdateScope) -> None:
        if scope == "whole" or self._scope is not None:
            self.abandon("Another update was started.")
        if self._update is None:
            self._update = self._weights.new_update()
            self._update.owed = frozenset(self._unsettled)
            self._completed, self._earlier, self._undecided = set(), set(), set()
        self._scope, self.is_under_way, self._began_whole = scope, True, self.fault is None
        self._announced, self._arrived = set(), set()

    def _go_on(self, command: UpdateCommand) -> None:
        match command:
            case ExpectWeights(headers):
                self._announce(self._weights.as_saved(_on_meta(headers)))
            case WriteTensors(tensors):
                self._announce(tensors := self._weights.as_saved(tensors.items()))
                self._write(tensors)
            case WriteFile(path):
                with together(self._ranks):
                    mapped = map_safetensors(Path(path))
                    tensors = self._weights.as_saved((name, tensor()) for name, tensor in mapped.items())
                self._announce(tensors)
                self._write(tensors)
            case WriteFolder(path):
                with together(self._ranks):
                    tensors = self._weights.read_folder(path)
                self._announce(tensors)
                if missing := self._anywhere(self._current.missing(announced_will_do=True)):
                    raise ModelError(f"{path} lacks {_some(missing)}.")
                self._write(tensors, is_whole=True)
            case ReceiveWeights(headers):
                self._receive(headers)
            case CloseUpdate(is_partial):
                self._close(is_partial)

    @property
    def _current(self) -> WeightUpdate:
        assert self._update is not None
        return self._update

    def _announce(self, tensors: Mapping[str, Tensor]) -> None:
        update, new = self._current, [name for name in tensors if name not in self._announced]
        self._announced.update(new)
        repeats_completed = not self._completed.isdisjoint(new)
        if not self._earlier.isdisjoint(new) or (repeats_completed and self._announced <= self._completed):
            update.owed = frozenset(self._unsettled)
            self._forget(self._completed | self._earlier)
        elif repeats_completed:  # it also goes on from the calls since, so the new update began with those
            self._forget(self._completed)
        with together(self._ranks):
            update.announce(tensors)
        unused = set.intersection(*self._of_ranks(name for name in [*self._undecided, *new] if not update.uses(name)))
        self._undecided = set(self._anywhere(filter(update.may_use_later, unused)))
        self._refuse_unknown(unused - self._undecided)

    def _forget(self, names: set[str]) -> None:
        self._current.forget(names)
        self._completed, self._earlier = self._completed - names, self._earlier - names
        self._undecided -= names

    def _refuse_unknown(self, names: Iterable[str]) -> None:
        if unknown := self._anywhere(name for name in names if not self._weights.is_needless(name)):
            raise ModelError(f"The model has no place for {_some(unknown)}. Names must be those of transformers.")

    def _write(self, tensors: Mapping[str, Tensor], is_whole: bool = False) -> None:
        if repeated := self._arrived.intersection(tensors):
            raise ModelError(f"{min(repeated)} came twice in one update.")
        self._arrived.update(tensors)
        with together(self._ranks):
            self._current.take(tensors, is_whole)
        self._is_mixed = True
        self._unsettled |= self._current.ready
        with together(self._ranks):
            self._current.write(self._undecided)

    def _receive(self, headers: Sequence[TensorHeader]) -> None:
        with self._trainer.receiving(expected := _on_meta(headers)) as broadcast:
            self._announce(self._weights.as_saved(expected))
            while not broadcast.is_done:
                with together(self._ranks):
                    tensors = self._weights.as_saved(broadcast.next_bucket())
                self._write(tensors)

    def _close(self, is_partial: bool) -> None:
        update = self._current
        if not self._arrived:
            raise ModelError("The update brought no tensors.")
        missing, unfinished = self._anywhere(update.missing()), self._anywhere(update.unfinished())
        self._earlier |= self._announced
        if (missing or unfinished) and self._scope == "bucket":
            self._fault = f"An update is incomplete: {f'it lacks {_some(missing)}.' if missing else unfinished[0]}"
        else:
            self._refuse_unknown(self._undecided)
            if unfinished:
                raise ModelError(unfinished[0])
            if missing and not (is_partial and self._began_whole):
                advice = "A partial one needs a whole model to start from." if is_partial else _PARTIAL
                raise ModelError(f"The update lacks {_some(missing)}. {advice}")
            self._weights.refresh()
            self._is_mixed = self.is_under_way = False
            self.version += 1
            self._completed, self._earlier = self._completed | self._earlier, set()
            self._unsettled, update.owed = set(), frozenset()
            if is_partial:
                self._update = None
        self._scope = None

    def _of_ranks(self, names: Iterable[str]) -> list[set[str]]:
        messages = self._ranks.exchange(msgspec.msgpack.encode(list(names)))
        return [set(msgspec.msgpack.decode(message)) for message in messages]

    def _anywhere(self, names: Iterable[str]) -> list[str]:
        return sorted(set().union(*self._of_ranks(names)))


def _on_meta(headers: Sequence[TensorHeader]) -> list[tuple[str, Tensor]]:
    def tensor(header: TensorHeader) -> Tensor:
        dtype = vars(torch).get(header.dtype.removeprefix("torch."))
        if not isinstance(dtype, torch.dtype):
            raise ModelError(f"{header.name} has the dtype {header.dtype}, which torch does not know.")
        if min(header.shape, default=0) < 0 or math.prod(filter(None, header.shape)) > _MOST_ELEMENTS:
            raise ModelError(f"{header.name} has the shape {header.shape}, which no model's tensor has.")
        if dtype in _QUANTIZED_TENSORS:
            raise ModelError(f"{header.name} has the dtype {header.dtype}. Send its dequantize().")
        return torch.empty(header.shape, dtype=dtype, device="meta")

    return [(header.name, tensor(header)) for header in headers]


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more tensors"
