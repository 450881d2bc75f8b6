"""Reads Kimi's and Moonlight's `tiktoken.model`: one token a line, as its bytes in Base64 and its rank.

The file holds neither the pattern that splits text nor the special tokens. The checkpoint's code, which never runs,
supplies both, so they are stated here.
"""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenloom.text.byte_level import byte_level_characters, ranked_bpe

TIKTOKEN_FILE = "tiktoken.model"

_RESERVED_IDS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
]
_PIECES = [r"\p{Han}+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]


def read_tiktoken(path: Path, config: Mapping[str, Any]) -> Tokenizer:
    """The file as a tokeniser. `config` is tokenizer_config.json, which names some of the ids that follow the ranks."""
    if (kind := config.get("tokenizer_class")) != "TikTokenTokenizer":
        raise ValueError(f"only Kimi's form of {TIKTOKEN_FILE} is known, and this one is for the class {kind}")
    ranks = _read_ranks(path)
    tokenizer = ranked_bpe(ranks, "|".join(_PIECES))

    named = {int(token_id): entry for token_id, entry in config.get("added_tokens_decoder", {}).items()}
    if min(named, default=0) >= len(ranks) + _RESERVED_IDS:
        raise ValueError(f"{path.name} is cut short: it has {len(ranks)} tokens, and the next has id {min(named)}")
    added = []
    for token_id in range(len(ranks), max([len(ranks) + _RESERVED_IDS - 1, *named]) + 1):
        entry = named.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True})
        added.append(AddedToken(entry["content"], special=entry.get("special", False), normalized=False))
    tokenizer.add_tokens(added)
    for token_id, entry in named.items():
        if tokenizer.token_to_id(entry["content"]) != token_id:
            raise ValueError(f"{entry['content']} cannot have id {token_id}, as {path.name} has {len(ranks)} tokens")
    return tokenizer


def _read_ranks(path: Path) -> dict[str, int]:
    characters = byte_level_characters()
    ranks: dict[str, int] = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(characters)] = int(rank)
            except ValueError:
                raise ValueError(f"line {number} of {path.name} is not a token in Base64 and its rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= set(characters.values()):
        raise ValueError(f"{path.name} lacks some of its tokens")
    return ranks
