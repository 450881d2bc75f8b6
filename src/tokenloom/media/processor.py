"""The front end's half of an image processor: it expands a prompt's placeholders, from the pictures' sizes alone."""

import bisect
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.pictures import Picture, PictureInfo
from tokenloom.media.families import SETTINGS_BY_MODEL_TYPE
from tokenloom.media.families.base import Outline, ProcessorSettings, Run
from tokenloom.media.files import PictureFile


class Tokens(Protocol):
    """What is needed of the tokeniser."""

    @property
    def special_ids(self) -> frozenset[int]: ...

    def encode_continuation(self, text: str) -> list[int]: ...

    def token_bytes(self, token_id: int) -> bytes: ...


class Expanded(NamedTuple):
    token_ids: list[int]
    pictures: tuple[Picture, ...]
    points: tuple[int, ...]


def settings_of(info: PictureInfo) -> ProcessorSettings:
    return msgspec.convert(info.settings, SETTINGS_BY_MODEL_TYPE[info.model_type])


class PictureProcessor:
    """Gives the token ids that transformers' processor would. Safe to share between threads."""

    def __init__(self, info: PictureInfo, tokenizer: Tokens | None) -> None:
        self._info, self._tokenizer = info, tokenizer
        self._settings = settings_of(info)
        self.token_id = self._settings.placeholder_id
        self._marker_ids: dict[str, list[int]] = {}

    @property
    def token(self) -> str:
        """The added token that a prompt has once for each picture."""
        return self._require_tokenizer().token_bytes(self.token_id).decode(errors="replace")

    @property
    def placeholder(self) -> str:
        """All that a chat template writes for a picture."""
        return self.token.join(self._settings.around_token)

    def expand(
        self,
        token_ids: Sequence[int],
        files: Sequence[PictureFile],
        kwargs: Mapping[str, Any] | None = None,
        points: Sequence[int] = (),
    ) -> Expanded:
        """The prompt with each picture's tokens in place, unless it has them already. `points`, which are places in the
        prompt, move along."""
        try:
            settings = self._settings.adjusted(kwargs) if kwargs else self._settings
        except ValueError as error:
            raise InvalidRequestError(f"Bad mm_processor_kwargs: {error}.", "mm_processor_kwargs") from None
        outlines = [self._outline(settings, file, number) for number, file in enumerate(files, 1)]
        if (spans := self._spans_if_expanded(token_ids, outlines)) is None:
            token_ids, spans, points = self._expand(token_ids, outlines, points)
        processing, changes = msgspec.json.encode(settings), settings.changes_from(self._settings)
        pictures = tuple(
            Picture(
                key=hashlib.sha256(file.digest + processing).digest(),
                start=start,
                end=end,
                is_bidirectional=self._info.is_bidirectional,
                data=file.data,
                kwargs=changes,
                columns=outline.columns,
            )
            for file, outline, (start, end) in zip(files, outlines, spans, strict=True)
        )
        return Expanded(list(token_ids), pictures, tuple(points))

    def _outline(self, settings: ProcessorSettings, file: PictureFile, number: int) -> Outline:
        name = f"Picture {number}, of {file.width} x {file.height} pixels,"
        if settings is not self._settings and settings.max_tokens > 2**20:  # before its rows are listed
            raise InvalidRequestError("mm_processor_kwargs allow pictures of over a million tokens.")
        try:
            outline = settings.outline(*settings.accepted_size(file.width, file.height))
        except ValueError as error:
            raise InvalidRequestError(f"{name} cannot be processed: {error}.") from None
        if outline.embeddings > self._info.max_tokens:
            raise InvalidRequestError(
                f"{name} would take {outline.embeddings} tokens, and this engine has room for {self._info.max_tokens} "
                "a picture. Send a smaller one, lower its size in mm_processor_kwargs, or start the engine with a "
                "larger --max-model-len and --mm-processor-kwargs."
            )
        return outline

    def _spans_if_expanded(self, token_ids: Sequence[int], outlines: list[Outline]) -> list[tuple[int, int]] | None:
        """Trainers send the ids that transformers' processor gave them."""
        counts = [outline.embeddings for outline in outlines]
        if token_ids.count(self._info.token_id) != sum(counts) or sum(counts) == len(counts):
            return None
        places = [at for at, token_id in enumerate(token_ids) if token_id == self._info.token_id]
        spans = [
            (places[first], places[after - 1] + 1)
            for first, after in itertools.pairwise(itertools.accumulate(counts, initial=0))
        ]
        for outline, (start, end) in zip(outlines, spans, strict=True):
            body, first, after = self._body(outline)
            if list(token_ids[start:end]) != body[first:after]:
                return None
        return spans

    def _expand(
        self, token_ids: Sequence[int], outlines: list[Outline], points: Sequence[int]
    ) -> tuple[list[int], list[tuple[int, int]], list[int]]:
        places = [at for at, token_id in enumerate(token_ids) if token_id == self.token_id]
        if len(places) != len(outlines):
            name = f"the token {self.token_id}" if self._tokenizer is None else self.placeholder
            raise InvalidRequestError(
                f"The prompt has {len(places)} placeholders for {len(outlines)} pictures. Write {name} once for each."
            )
        expanded: list[int] = []
        spans, shifts, after = [], [], ""
        for begin, end, outline in zip(
            [0, *(place + 1 for place in places)], [*places, len(token_ids)], [*outlines, None], strict=True
        ):
            text = self._with_text_before(after, list(token_ids[begin:end]))
            shifts.append(len(expanded) + len(text) - end)
            if outline is None:
                expanded += text
                break
            expanded += self._with_text_after(text, outline.before)
            body, first, last = self._body(outline)
            spans.append((len(expanded) + first, len(expanded) + last))
            expanded += body
            after = outline.after
        return expanded, spans, [point + shifts[bisect.bisect_left(places, point)] for point in points]

    def _body(self, outline: Outline) -> tuple[list[int], int, int]:
        """The ids of its parts, and where among them the image tokens begin and end."""
        token_ids: list[int] = []
        edges = []
        for part in outline.parts:
            if isinstance(part, Run):
                edges += [len(token_ids), len(token_ids) + part.tokens]
                token_ids += [self._info.token_id] * part.tokens
            elif isinstance(part, str):
                if part not in self._marker_ids:
                    self._marker_ids[part] = self._require_tokenizer().encode_continuation(part)
                token_ids += self._marker_ids[part]
            else:
                token_ids.append(part)
        return token_ids, edges[0], edges[-1]

    def _with_text_before(self, text: str, token_ids: list[int]) -> list[int]:
        if not text:
            return token_ids
        count, joined = self._plain_end(token_ids, step=1)
        return self._require_tokenizer().encode_continuation(text + joined) + token_ids[count:]

    def _with_text_after(self, token_ids: list[int], text: str) -> list[int]:
        if not text:
            return token_ids
        count, joined = self._plain_end(token_ids, step=-1)
        return token_ids[: len(token_ids) - count] + self._require_tokenizer().encode_continuation(joined + text)

    def _plain_end(self, token_ids: list[int], step: int) -> tuple[int, str]:
        """How many tokens at one end may be tokenised again, and their text.

        That text must give the same ids back. One in which a user spelled out a special token does not.
        """
        tokenizer = self._require_tokenizer()
        plain = list(itertools.takewhile(lambda token_id: token_id not in tokenizer.special_ids, token_ids[::step]))
        for count in (len(plain), min(1, len(plain))):
            ids = plain[:count][::step]
            text = b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace")
            if tokenizer.encode_continuation(text) == ids:
                return count, text
        return 0, ""

    def _require_tokenizer(self) -> Tokens:
        if self._tokenizer is None:
            raise InvalidRequestError("This model's pictures need its tokeniser, and it runs without one.")
        return self._tokenizer
