"""A checkpoint's tokeniser, read from its files alone: the checkpoint's code never runs."""

import bisect
import functools
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from tokenloom.core.errors import ModelError
from tokenloom.loading import hub
from tokenloom.text.byte_level import byte_level_bytes
from tokenloom.text.json_input import valid_unicode
from tokenloom.text.tiktoken_file import TIKTOKEN_FILE, read_tiktoken

_OTHER_FORMS = ("tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", TIKTOKEN_FILE)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", *_OTHER_FORMS))


class Tokenizer:
    """The tokeniser: text to token ids, and ids to bytes. Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = _optional_json(folder / "special_tokens_map.json") | _optional_json(
            folder / "tokenizer_config.json"
        )
        self.named_tokens = {
            name: text
            for name, value in self.config.items()
            if name.endswith("_token") and isinstance(text := _token_text(value), str)
        }
        self.is_tiktoken = (folder / TIKTOKEN_FILE).exists() and not (folder / "tokenizer.json").exists()
        self._backend = backend = _load_backend(folder, self.config)
        backend.no_truncation()
        backend.no_padding()
        self._declare_configured_tokens()
        added = backend.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._is_byte_level = "ByteLevel" in repr(backend.decoder)
        self._anchor = backend.encode("a", add_special_tokens=False).ids[-1:]
        self._bytes = {token_id: token.content.encode() for token_id, token in added.items()}

        # Added tokens are matched before the normaliser runs. One that is split by this mark is therefore
        # not matched, and is then tokenised in its context like any other text.
        self._mark = "q" + secrets.token_hex(12)
        steps = [normalizers.Replace(self._mark, ""), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A text's token ids. With `add_special_tokens`, the tokeniser adds its BOS, unless the text brings its own."""
        # The batch form releases the GIL, so a long prompt stalls no other thread.
        [encoding] = self._backend.encode_batch_fast([valid_unicode(text)], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        bos = self.added_ids.get(self.named_tokens.get("bos_token", ""))
        return ids[1:] if ids[:2] == [bos, bos] and encoding.special_tokens_mask[:2] == [1, 0] else ids

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of a text in mid-reply: without BOS, and without the space that SentencePiece puts before a text."""
        ids = self.encode(text, add_special_tokens=False)
        if b"".join(map(self.token_bytes, ids)) == b" " + text.encode(errors="replace"):
            line_break = self.encode("\n", add_special_tokens=False)
            return self.encode("\n" + text, add_special_tokens=False)[len(line_break) :]
        return ids

    def encode_with_points(self, text: str, offsets: Iterable[int]) -> tuple[list[int], list[int]]:
        """The ids, with no BOS added, and for each offset in the text the number of tokens that end by there."""
        [encoding] = self._backend.encode_batch([valid_unicode(text)], add_special_tokens=False)

        def end_of(index: int) -> int:
            return (encoding.token_to_chars(index) or (0, 0))[1]  # None is only for a token that no text gave

        return encoding.ids, [bisect.bisect_right(range(len(encoding)), offset, key=end_of) for offset in offsets]

    def decode(self, token_ids: Sequence[int]) -> str:
        [text] = self._backend.decode_batch([token_ids], skip_special_tokens=False)  # the batch form releases the GIL
        return str(text)

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes of a token in mid-text. Ids that only pad the model's embedding have none."""
        try:
            return self._bytes[token_id]
        except KeyError:
            return self._bytes.setdefault(token_id, self._look_up_bytes(token_id))

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def escaper(self, tokens: Iterable[str]) -> Callable[[str], str]:
        """A function that marks these added tokens in a text, so that `encode` reads them as plain characters."""
        splittable = [token for token in tokens if len(token) > 1 and not token.isspace()]
        if not splittable:
            return str
        rests: dict[str, list[str]] = {}
        for token in splittable:
            rests.setdefault(token[0], []).append(re.escape(token[1:]))
        pattern = re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()))
        return functools.partial(pattern.sub, r"\g<0>" + self._mark)

    def to_json(self) -> str:
        """The tokeniser as tokenizer.json would hold it."""
        return str(self._backend.to_str())

    @functools.cached_property
    def prefixes_space(self) -> bool:
        """Whether a text's first token carries a space that is no part of the text, as SentencePiece's does."""
        ids = self.encode("a", add_special_tokens=False)
        return b"".join(map(self.token_bytes, ids)).startswith(b" ")

    def _look_up_bytes(self, token_id: int) -> bytes:
        piece = self._backend.id_to_token(token_id)
        if piece is None:
            return b""
        if self._is_byte_level:
            alphabet = byte_level_bytes()
            return b"".join(alphabet.get(character) or character.encode() for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self.decode([*self._anchor, token_id]).removeprefix(self.decode(self._anchor)).encode()

    def _declare_configured_tokens(self) -> None:
        """Add the tokens that only tokenizer_config.json declares, and match all before the normaliser runs."""
        backend = self._backend
        tokens = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        for _, entry in sorted(self.config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            tokens.setdefault(entry["content"], AddedToken(entry["content"], special=entry.get("special", False)))
        for text in self.named_tokens.values():
            if text and backend.token_to_id(text) is not None:
                tokens.setdefault(text, AddedToken(text)).special = True
        backend.add_tokens(
            [
                AddedToken(text, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=token.special)
                for text, token in tokens.items()
            ]
        )


def _load_backend(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    file = folder / "tokenizer.json"
    try:
        if file.exists():
            return tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        if (folder / TIKTOKEN_FILE).exists():
            return read_tiktoken(folder / TIKTOKEN_FILE, config)
        from transformers import AutoTokenizer  # slow, and imports torch: only to convert an older form

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # both libraries raise bare Exceptions
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"The tokeniser in {folder} cannot be read: {reason}") from None


def _optional_json(path: Path) -> dict[str, Any]:
    return hub.read_json(path) if path.exists() else {}


def _token_text(value: Any) -> Any:
    return value.get("content") if isinstance(value, dict) else value
