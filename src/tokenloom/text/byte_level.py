"""Byte-level BPE: its alphabet, in which each byte is one visible character, and its model from ranks."""

import functools
from collections.abc import Iterator, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers


@functools.cache
def byte_level_characters() -> dict[int, str]:
    """Each byte's character: a visible Latin-1 byte stands for itself, and the others are numbered from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = sorted(set(range(256)) - visible)
    return {byte: chr(byte) for byte in visible} | {byte: chr(0x100 + index) for index, byte in enumerate(hidden)}


@functools.cache
def byte_level_bytes() -> dict[str, bytes]:
    return {character: bytes([byte]) for byte, character in byte_level_characters().items()}


def ranked_bpe(ranks: dict[str, int], pattern: str, leading_tokens: Sequence[str] = ()) -> Tokenizer:
    """A tokeniser that merges as tiktoken does. `pattern` splits the text; `leading_tokens` take the first ids."""
    vocabulary = {text: token_id for token_id, text in enumerate(leading_tokens)} | ranks
    # A piece that is a token as a whole is taken as it is, whether or not merges lead there.
    tokenizer = Tokenizer(models.BPE(vocabulary, list(_merges(ranks)), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _merges(ranks: dict[str, int]) -> Iterator[tuple[str, str]]:
    """The BPE merges: every split of every token, since tiktoken merges by the rank of the result alone."""
    for token in sorted(ranks, key=ranks.__getitem__):
        for cut in range(1, len(token)):
            if token[:cut] in ranks and token[cut:] in ranks:
                yield token[:cut], token[cut:]
