"""A scheme: which encoding each matrix of a model has."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tokenloom.kernels.matrix import Format
from tokenloom.quant.encodings import Encoding
from tokenloom.quant.source import TensorSource, spellings


class Rule(NamedTuple):
    """The modules whose names begin with a match have this encoding; with None, they are not quantised."""

    modules: re.Pattern[str]
    encoding: Encoding | None

    @classmethod
    def of(cls, patterns: Sequence[str], encoding: Encoding | None) -> "Rule":
        return cls(re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)"), encoding)


@dataclass(frozen=True)
class Scheme:
    """The first rule that matches a module counts. A module that none matches is not quantised."""

    method: str  # as quant_method and --quantization name it
    rules: tuple[Rule, ...]
    at_load: bool = False  # the checkpoint is in 16 bits, and is quantised as it loads

    @cached_property
    def encodings(self) -> list[Encoding]:
        return list(dict.fromkeys(rule.encoding for rule in self.rules if rule.encoding is not None))

    @cached_property
    def cut_block(self) -> int:
        """Cuts between ranks fall on multiples of this, wherever they are free to."""
        formats = [encoding.format for encoding in self.encodings]
        return math.lcm(
            *(size for format in formats for size in (format.block_rows, format.block_columns or 1, format.column_step))
        )

    def configured(self, name: str) -> Encoding | None:
        """The encoding that the config gives the matrix of that name."""
        names = spellings(name.removesuffix(".weight"))
        return next((rule.encoding for rule in self.rules if any(map(rule.modules.match, names))), None)

    def stored(self, name: str, source: TensorSource) -> Encoding | None:
        """The encoding in which the source holds it, if any. The tensors have the last word, since configs are
        careless about what they leave unconverted."""
        if self.at_load or source.is_plain(name):
            return None
        found = [encoding for encoding in self.encodings if encoding.is_in(source, name)]
        if len(found) == 1:
            return found[0]
        configured = self.configured(name)
        if configured is not None and configured.tensor_names(name)[0] in source:
            return configured
        return found[0] if found else None

    def format_of(self, name: str, source: TensorSource | None) -> Format | None:
        """The device format for the matrix: as the source holds it, or else by the config."""
        if source is not None and not self.at_load and source.is_plain(name):
            return None
        encoding = (None if source is None else self.stored(name, source)) or self.configured(name)
        return None if encoding is None else encoding.format
