"""Puts pictures into a prompt's tokens."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.pictures import Picture
from tokenloom.core.protocol import EngineInfo
from tokenloom.media.limits import max_pictures
from tokenloom.media.processor import PictureProcessor
from tokenloom.media.sources import PictureSources, url_or_path
from tokenloom.text.conversation import Chat, Message
from tokenloom.text.frontend import Encoded, Frontend
from tokenloom.text.media_parts import PICTURE_KINDS, PictureTokens
from tokenloom.text.messages import convert


class PicturePrompt(msgspec.Struct, frozen=True):
    """A plain prompt with pictures. Its author has written the model's token for each."""

    prompt: str | Sequence[int]
    sources: Sequence[Any]
    processor_kwargs: dict[str, Any] = {}


def with_pictures(
    prompt: str | Sequence[int], multi_modal_data: Any, processor_kwargs: Any
) -> str | Sequence[int] | PicturePrompt:
    """Reads vLLM's `multi_modal_data`, which only Python callers give."""
    if multi_modal_data is None:
        return prompt
    if not isinstance(multi_modal_data, Mapping):
        raise InvalidRequestError('multi_modal_data must be a dict, such as {"image": picture}.', "multi_modal_data")
    listed = {modality: _listed(items) for modality, items in multi_modal_data.items()}
    for modality in (modality for modality, items in listed.items() if items and modality != "image"):
        raise InvalidRequestError(f"{modality} in multi_modal_data is not supported: only image.", "multi_modal_data")
    sources = list(map(url_or_path, listed.get("image", ())))
    kwargs = convert(processor_kwargs or {}, dict[str, Any], "mm_processor_kwargs")
    return PicturePrompt(prompt, sources, kwargs) if sources else prompt


def _listed(items: Any) -> list[Any]:
    if isinstance(items, list | tuple) or getattr(items, "ndim", None) == 4:  # an array may stack several
        return list(items)
    return [] if items is None else [items]


class PromptPictures:
    """A model's way with pictures, which may be to refuse them. Safe to share between threads."""

    def __init__(self, frontend: Frontend, info: EngineInfo) -> None:
        self._frontend = frontend
        self._info = info
        self._max_count = max_pictures(frontend.options)
        self._sources = PictureSources(frontend.options)

    @property
    def are_taken(self) -> bool:
        return self._info.pictures is not None

    @functools.cached_property
    def _processor(self) -> PictureProcessor:
        if self._info.pictures is None:
            message = f"Pictures in multi_modal_data are not supported: {self._info.no_pictures}."
            raise InvalidRequestError(message, "multi_modal_data")
        return PictureProcessor(self._info.pictures, self._frontend.tokenizer)

    def encode_chat(self, chat: Chat, max_tokens: int) -> Encoded:
        tokens = None
        if self.are_taken:
            self._frontend.require_tokenizer()
            tokens = PictureTokens(self._processor.token, self._processor.placeholder)
        if any(message.media for message in chat.messages):
            chat = msgspec.structs.replace(chat, messages=list(map(self._readable, chat.messages)))
        self._check_count(sum(len(message.media) for message in chat.messages))
        encoded = self._frontend.encode_chat(chat, max_tokens, self._info.keeps_states, tokens)
        if not encoded.picture_parts:
            return encoded
        return self.expand(encoded, [part.source() for part in encoded.picture_parts], chat.processor_kwargs)

    def expand(self, encoded: Encoded, sources: Sequence[Any], processor_kwargs: dict[str, Any]) -> Encoded:
        """The prompt with all of each picture's tokens, where it had one."""
        processor = self._processor
        self._check_count(len(sources))
        files = self._sources.load(sources)
        token_ids, pictures, points = processor.expand(
            encoded.token_ids, files, processor_kwargs, encoded.resume_points
        )
        return Encoded(token_ids, encoded.syntax, tuple(points), pictures=pictures)

    def _readable(self, message: Message) -> Message:
        if self.are_taken:
            return message.with_only(PICTURE_KINDS, "this model reads only text and images")
        # A tool's notice is for the model, which has no use for the cause.
        is_picture = message.role != "tool" and all(part.kind in PICTURE_KINDS for part in message.media)
        return message.with_only((), self._info.no_pictures if is_picture else "this model reads only text")

    def _check_count(self, count: int) -> None:
        if count > self._max_count:
            raise InvalidRequestError(
                f"At most {self._max_count} image(s) may be provided in one prompt, and this one has {count}. "
                "--limit-mm-per-prompt sets that limit."
            )


def pictures_within(pictures: Sequence[Picture], start: int, end: int) -> tuple[Picture, ...]:
    """The pictures of a prompt that is truncated to the tokens from `start` up to `end`."""
    kept = []
    for number, picture in enumerate(pictures, 1):
        if start <= picture.start and picture.end <= end:
            kept.append(msgspec.structs.replace(picture, start=picture.start - start, end=picture.end - start))
        elif start < picture.end and picture.start < end:
            raise InvalidRequestError(
                f"truncate_prompt_tokens would cut through picture {number}, which lies at the tokens {picture.start} "
                f"to {picture.end - 1}. Keep more tokens or fewer, or leave the picture out.",
                "truncate_prompt_tokens",
            )
    return tuple(kept)
