"""The encoder cache, and the threads that get pictures ready for the tower."""

import logging
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokenloom.core.errors import one_line
from tokenloom.core.pictures import Picture
from tokenloom.models.tower import Tower

if TYPE_CHECKING:  # it imports Pillow
    from tokenloom.media.processor_pixels import Preprocessor

logger = logging.getLogger(__name__)

CACHE_BYTES = 2 * 2**30  # of host memory, taken as it fills
_PREPARED_TOKENS = 2**16  # whose pixels may wait for the tower, at up to 14 KiB a token
_REMEMBERED_KEYS = 2**16
_THREADS = 4

Prepared = dict[str, Tensor] | Tensor  # the tower's inputs, or its result


class PictureEncoder:
    """Encodes each picture alone and once, and keeps the result in host memory, where it costs no KV cache.

    On a GPU the tower runs within a step, in the memory that the decoder leaves idle. On a CPU one picture can take
    minutes, so there it `encodes_ahead`, in the thread that prepares the picture.
    """

    def __init__(self, tower: Tower, preprocess: "Preprocessor", levels: int, encodes_ahead: bool) -> None:
        self.tower = tower
        self.encoded = 0  # pictures that have passed through the tower
        self.failures: OrderedDict[bytes, str] = OrderedDict()  # of the tower, by key
        self._preprocess = preprocess
        self._row_shape = (levels, tower.hidden_size)
        self._encodes_ahead = encodes_ahead
        self._threads = ThreadPoolExecutor(1 if encodes_ahead else _THREADS, "tokenloom-pictures")
        self._prepared: dict[bytes, tuple[Future[Prepared], int]] = {}  # each with its tokens
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # also those that have left the cache

    @property
    def can_prepare_more(self) -> bool:
        return sum(tokens for _, tokens in self._prepared.values()) < _PREPARED_TOKENS

    def is_new(self, picture: Picture) -> bool:
        """One that was encoded before is not prepared ahead: the prefix cache has probably made it needless."""
        return picture.key not in self._seen

    def prepare(self, picture: Picture) -> Future[Prepared]:
        """Decodes and preprocesses it beside the step loop. The result stays until it is encoded or discarded."""
        if picture.key not in self._prepared:
            future = self._threads.submit(self._prepare, picture)
            self._prepared[picture.key] = future, picture.end - picture.start
        return self._prepared[picture.key][0]

    def discard(self, key: bytes) -> None:
        if key in self._prepared:
            self._prepared.pop(key)[0].cancel()

    def leave_tower_alone(self) -> None:
        """Returns when no thread reads the tower's weights, nor will before the next `prepare`."""
        for key in list(self._prepared):
            self.discard(key)
        if self._encodes_ahead:
            self._threads.submit(lambda: None).result()

    def clear(self) -> None:
        """Pictures are encoded anew from here on, as they must be once the tower's weights have changed."""
        for key in list(self._prepared):
            self.discard(key)
        self._cache.clear()
        self._seen.clear()
        self._cached_bytes = 0

    def embeddings(self, picture: Picture, tokens: int) -> Tensor:
        """[tokens, levels, hidden size] on the host. NaN if the tower fails, which ends this picture's requests."""
        key = picture.key
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        try:
            embeddings = self._encode(picture, tokens)
        except Exception as error:
            logger.exception("A picture of %d tokens could not be encoded.", tokens)
            _remember(self.failures, key, one_line(error)[:300])
            return torch.full(self._row_shape, torch.nan, dtype=self.tower.dtype).expand(tokens, -1, -1)
        self.failures.pop(key, None)
        _remember(self._seen, key, None)
        self._cache[key] = embeddings
        self._cached_bytes += embeddings.nbytes
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return embeddings

    def _prepare(self, picture: Picture) -> Prepared:
        inputs = self._preprocess(picture.data, picture.kwargs)
        return self.tower.encode(inputs) if self._encodes_ahead else inputs

    def _encode(self, picture: Picture, tokens: int) -> Tensor:
        ahead = self._prepared.pop(picture.key, None)
        prepared = self._prepare(picture) if ahead is None else ahead[0].result()
        embeddings = prepared if isinstance(prepared, Tensor) else self.tower.encode(prepared)
        self.encoded += 1
        if embeddings.shape != (tokens, *self._row_shape):
            raise ValueError(f"the tower gave embeddings of the shape {list(embeddings.shape)} for {tokens} tokens")
        # Into pinned memory. Only copies back to the device read it, and those follow on the same stream.
        return embeddings.to("cpu", non_blocking=True)


def _remember(recent: OrderedDict, key: bytes, value: object) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _REMEMBERED_KEYS:
        recent.popitem(last=False)
