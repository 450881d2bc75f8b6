"""The engine's options as scripts for vLLM hold them."""

import argparse
import json
import os
from typing import Any

import msgspec

from tokenloom.core.options import EngineOptions, value_type


class EngineArgs:
    """A model and its options, for `AsyncLLM.from_engine_args`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self.model = model
        self.settings = settings

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Give a script's parser the engine's flags. What it parses are keywords for `LLM`."""
        for field in msgspec.structs.fields(EngineOptions):
            flag, kind = "--" + field.name.replace("_", "-"), value_type(field)
            if kind is bool:
                parser.add_argument(flag, action=argparse.BooleanOptionalAction)
            elif kind is list:
                parser.add_argument(flag, nargs="+")
            else:
                parser.add_argument(flag, type=json.loads if kind is dict else kind)
        return parser
