"""Steps whose prompts have pictures."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom.core.pictures import Picture
from tokenloom.core.protocol import EngineRequest
from tokenloom.kernels.batch import Batch, MultiAxisPositions, PictureRows, PrefillMetadata, Span
from tokenloom.models.seeing import Sight
from tokenloom.parallel.executor import Executor
from tokenloom.runner.picture_encoder import PictureEncoder
from tokenloom.runner.picture_positions import axis_positions, rotary_offset
from tokenloom.runner.slots import Slots
from tokenloom.scheduler.step_plan import Admission


class _Part(NamedTuple):
    """The image tokens that one chunk has of one picture."""

    picture: Picture
    tokens: int  # of the whole picture
    own: slice  # of those
    positions: np.ndarray
    span: Span  # the chunk's


class PictureSteps:
    """Adds to a batch what its pictures need: embeddings, rotary positions, and where attention looks both ways."""

    def __init__(
        self, executor: Executor, slots: Slots, sight: Sight, token_id: int, encoder: PictureEncoder | None
    ) -> None:
        """`executor` runs the model with the stages in which pictures enter. A group's first rank has the encoder."""
        self.executor = executor
        self.encoder = encoder
        self._sight, self._token_id = sight, token_id
        self._transfers, self._rotary_offsets = slots.transfers, slots.block_tables.rotary_offsets
        self._requests: dict[int, EngineRequest] = {}  # by slot, those with pictures

    def admit(self, admitted: Sequence[Admission]) -> None:
        changed = {}
        for admission in admitted:
            slot, request = admission.slot, admission.request
            if self._requests.pop(slot, None) or request.pictures:
                changed[slot] = request.pictures
            if request.pictures:
                self._requests[slot] = request
        if changed and self._rotary_offsets is not None:
            slots, offsets = self._transfers.upload([[*changed], [*map(rotary_offset, changed.values())]])
            self._rotary_offsets.index_copy_(0, slots, offsets.int())

    def fill(self, batch: Batch) -> bool:
        """Completes the batch of a step with prompts, and says whether it must run on this executor.

        Deepstack changes the collectives between data-parallel groups, which do not know of each other's pictures.
        """
        if self._requests and batch.prefill and any(span.slot in self._requests for span in batch.prefill[0].spans):
            self._fill(batch)
        is_shared = self._sight.deepstack_layers > 0 and self.executor.plan.layout.data_parallel > 1
        return batch.pictures is not None or is_shared

    def _fill(self, batch: Batch) -> None:
        spans = batch.prefill[0].spans
        if self._sight.axis_of_pair:
            self._fill_positions(batch.prefill, spans)
        parts = [part for span in spans for part in self._parts(span)]
        if not parts:
            return
        decodes = len(batch.token_ids) - len(batch.prefill[0].positions)
        rows = [part.positions + (decodes + part.span.first_row - part.span.first_position) for part in parts]
        batch.pictures = PictureRows(self._transfers.upload(np.concatenate(rows)), self._embeddings(parts))
        if self._sight.stand_in_id is not None:
            batch.token_ids.index_fill_(0, batch.pictures.rows, self._sight.stand_in_id)
        runs = [run for part in parts if part.picture.is_bidirectional for run in _runs(part)]
        for metadata in batch.prefill:
            if metadata.window or self._sight.full_layers_look_ahead:
                metadata.bidirectional, metadata.bidirectional_in_window = runs, self._sight.window_hides_picture

    def _pictures(self, span: Span) -> Sequence[Picture]:
        return self._requests[span.slot].pictures if span.slot in self._requests else ()

    def _parts(self, span: Span) -> Iterator[_Part]:
        start, end = span.first_position, span.first_position + span.length
        for picture in self._pictures(span):
            if picture.start < end and start < picture.end:
                token_ids = np.array(self._requests[span.slot].prompt_token_ids[picture.start : picture.end])
                positions = picture.start + np.flatnonzero(token_ids == self._token_id)
                own = slice(*np.searchsorted(positions, [start, end]).tolist())
                if own.start < own.stop:
                    yield _Part(picture, len(positions), own, positions[own], span)

    def _embeddings(self, parts: Sequence[_Part]) -> Tensor | None:
        if self.encoder is None:
            return None
        on_host = [self.encoder.embeddings(part.picture, part.tokens)[part.own] for part in parts]
        return torch.cat([rows.to(self._transfers.device, non_blocking=True) for rows in on_host])

    def _fill_positions(self, groups: Sequence[PrefillMetadata], spans: Sequence[Span]) -> None:
        upload, lag = self._transfers.upload, self._sight.indexer_block - 1

        def axes(lag: int) -> np.ndarray:
            positions = (np.arange(span.length) + span.first_position - lag for span in spans)
            return np.concatenate(
                [axis_positions(self._pictures(span), own.clip(0)) for span, own in zip(spans, positions, strict=True)]
            )

        of_tokens, of_blocks = axes(0), axes(lag) if lag else None
        rotary_positions, multi_axis = upload(of_tokens[:, 0].copy(), np.int32), None
        if any(
            picture.start < span.first_position + span.length and span.first_position - lag < picture.end
            for span in spans
            for picture in self._pictures(span)
        ):
            pairs = upload(self._sight.axis_of_pair)
            multi_axis = MultiAxisPositions(
                upload(of_tokens).index_select(1, pairs),
                None if of_blocks is None else upload(of_blocks).index_select(1, pairs),
            )
        for metadata in groups:
            metadata.rotary_positions, metadata.multi_axis = rotary_positions, multi_axis


def _runs(part: _Part) -> Iterator[Span]:
    """Each crop of a picture looks only at itself, and text lies between them."""
    for run in np.split(part.positions, np.flatnonzero(np.diff(part.positions) > 1) + 1):
        first = int(run[0])
        yield Span(part.span.slot, part.span.first_row + first - part.span.first_position, first, len(run))
