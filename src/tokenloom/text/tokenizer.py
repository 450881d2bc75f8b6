"""A checkpoint's tokeniser, read from its files alone: the checkpoint's code never runs."""

import bisect
import functools
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from tokenloom.core.errors import ModelError
from tokenloom.loading import hub
from tokenloom.text.byte_level import byte_level_bytes
from tokenloom.text.json_input import valid_unicode
from tokenloom.text.tekken_file import TEKKEN_FILE, read_tekken
from tokenloom.text.tiktoken_file import TIKTOKEN_FILE, read_tiktoken

_OWN_FORMS = ("tokenizer.json", TIKTOKEN_FILE, TEKKEN_FILE)
_OLDER_FORMS = ("tokenizer.model", "vocab.json", "vocab.txt")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in (*_OWN_FORMS, *_OLDER_FORMS))


class Tokenizer:
    """The tokeniser: text to token ids, and ids to bytes. Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = next((name for name in _OWN_FORMS if (folder / name).exists()), None)  # None: transformers reads it
        config = _optional_json(folder / "special_tokens_map.json") | _optional_json(folder / "tokenizer_config.json")
        self._backend, implied = load_backend(folder, self.file, config)
        self.config = implied | {name: value for name, value in config.items() if value is not None}
        extra = self.config.get("extra_special_tokens")
        self.named_tokens = {
            name: text
            for name, value in (self.config | (extra if isinstance(extra, dict) else {})).items()
            if name.endswith("_token") and isinstance(text := _token_text(value), str)
        }
        backend = self._backend
        backend.no_truncation()
        backend.no_padding()
        self._declare_configured_tokens()
        added = backend.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._normalized = {token.content for token in added.values() if token.normalized}
        self._is_byte_level = "ByteLevel" in repr(backend.decoder)
        self._anchor = backend.encode("a", add_special_tokens=False).ids[-1:]
        self._bytes = {token_id: added[token_id].content.encode() for token_id in self.special_ids}
        self._added_id_sets: dict[frozenset[str], frozenset[int]] = {}

        # An added token that is split by a mark is not matched, and is then tokenised like any other text. Most are
        # matched before the normaliser, which takes their mark out; the others after it, so theirs stays for longer.
        self._mark, self._late_mark = ("q" + secrets.token_hex(12) for _ in range(2))
        steps = [normalizers.Replace(self._mark, ""), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
        if self._normalized:
            steps = [pre_tokenizers.Split(self._late_mark, "removed"), *filter(None, [backend.pre_tokenizer])]
            backend.pre_tokenizer = pre_tokenizers.Sequence(steps)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A text's token ids. With `add_special_tokens`, the tokeniser adds its BOS, unless the text brings its own."""
        # The batch form releases the GIL, so a long prompt stalls no other thread.
        [encoding] = self._backend.encode_batch_fast([valid_unicode(text)], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        bos = self.added_ids.get(self.named_tokens.get("bos_token", ""))
        return ids[1:] if ids[:2] == [bos, bos] and encoding.special_tokens_mask[:2] == [1, 0] else ids

    def count_added_around(self) -> tuple[int, int]:
        """How many special tokens `encode` puts before a text, and how many after it."""
        is_added = self._backend.encode("a").special_tokens_mask
        return is_added.index(0), is_added[::-1].index(0)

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
        late = tuple(self._normalized.intersection(splittable))

        def mark(match: re.Match[str]) -> str:
            return match[0] + (self._late_mark if match.string.startswith(late, match.start()) else self._mark)

        return functools.partial(pattern.sub, mark)

    def added_ids_in(self, markup: frozenset[str]) -> frozenset[int]:
        """The added tokens that this markup holds."""
        if markup not in self._added_id_sets:
            joined = "\n".join(markup)
            self._added_id_sets[markup] = frozenset(id_ for text, id_ in self.added_ids.items() if text in joined)
        return self._added_id_sets[markup]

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
            data = b"".join(alphabet.get(character) or character.encode() for character in piece)
            # An added token is plain text, unless it is spelled in the alphabet, as "ĠĠ" is for two spaces.
            is_plain = piece in self.added_ids and not (set(piece) <= alphabet.keys() and _is_utf8(data))
            return piece.encode() if is_plain else data
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self.decode([*self._anchor, token_id]).removeprefix(self.decode(self._anchor)).encode()

    def _declare_configured_tokens(self) -> None:
        """Add the tokens that only tokenizer_config.json declares, and mark those that it calls special."""
        backend = self._backend
        tokens = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        changed = {}
        for _, entry in sorted(self.config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            if entry["content"] not in tokens:
                flags = {name: entry[name] for name in _TOKEN_FLAGS if name in entry}
                changed[entry["content"]] = AddedToken(entry["content"], **flags)
        lists = (self.config.get(name) for name in ("additional_special_tokens", "extra_special_tokens"))
        listed = [_token_text(value) for values in lists if isinstance(values, list) for value in values]
        for text in (*self.named_tokens.values(), *(text for text in listed if text not in tokens)):
            if text and (text in changed or backend.token_to_id(text) is not None):
                token = changed.get(text) or tokens.get(text) or AddedToken(text, normalized=False)
                if not token.special or text not in tokens:
                    token.special = True
                    changed[text] = token
        backend.add_tokens(list(changed.values()))


def load_backend(folder: Path, file: str | None, config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokeniser in one of a folder's files, and the settings that this file implies."""
    try:
        if file == TEKKEN_FILE:
            return read_tekken(folder / file)
        if file == TIKTOKEN_FILE:
            return read_tiktoken(folder / file, config), {}
        if file is not None:
            return tokenizers.Tokenizer.from_str((folder / file).read_text(encoding="utf-8-sig")), {}
        from transformers import AutoTokenizer  # slow, and imports torch: only to convert an older form

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer, {}
    except Exception as error:  # both libraries raise bare Exceptions
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"The tokeniser in {folder} cannot be read: {reason}") from None


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _optional_json(path: Path) -> dict[str, Any]:
    return hub.read_json(path) if path.exists() else {}


def _token_text(value: Any) -> Any:
    return value.get("content") if isinstance(value, dict) else value
