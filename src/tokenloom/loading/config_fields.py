"""What a config means, by transformers' own classes, so that every default and old spelling means what it does there.

Where those classes find torch, they import its compiler and whatever else is installed, which takes longer than all the
rest of a start. So they run in a process that is shown no torch, while this one imports it.
"""

import contextlib
import json
import logging
import subprocess
import sys
import weakref
from types import SimpleNamespace
from typing import Any

from tokenloom.core.errors import ModelError, one_line
from tokenloom.parallel.launch import start_module

logger = logging.getLogger(__name__)


def transformers_config(raw: dict[str, Any], model: str) -> Any:
    from transformers import CONFIG_MAPPING

    model_type = raw.get("model_type")
    if model_type == "mistral" and "layer_types" in raw:
        model_type = "ministral"
    if model_type not in CONFIG_MAPPING:
        raise ModelError(f"{model} has the model_type {model_type!r}, which transformers does not know.")
    try:
        return CONFIG_MAPPING[model_type].from_dict(dict(raw))
    except Exception as error:
        raise ModelError(f"The config of {model} is not valid: {one_line(error)}") from None


class ConfigFields:
    """The attributes of `transformers_config`. The work begins when this is made."""

    def __init__(self, raw: dict[str, Any], model: str) -> None:
        self._raw, self._model = raw, model
        self._process: subprocess.Popen[bytes] | None = None
        if "transformers.configuration_utils" not in sys.modules:
            with contextlib.suppress(OSError, TypeError):  # no process to be had, or an override that is no JSON
                self._start(json.dumps(raw))

    def result(self) -> SimpleNamespace:
        """Whatever the other process could not do is done here, where it also raises its error."""
        if self._process is not None:
            fields, warnings = self._process.communicate()
            if self._process.returncode == 0 and fields:  # with SIGCHLD ignored, every code reads as 0
                for warning in warnings.decode(errors="replace").splitlines():
                    logger.warning("%s", warning)
                return SimpleNamespace(**json.loads(fields.splitlines()[-1]))
        return SimpleNamespace(**_fields(self._raw, self._model))

    def _start(self, line: str) -> None:
        quiet, pipe = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}, subprocess.PIPE  # or it advises to install torch
        process = start_module(__name__, [], quiet, stdin=pipe, stdout=pipe, stderr=pipe)
        weakref.finalize(self, _end, process)
        assert process.stdin is not None
        process.stdin.write(f"{line}\n".encode())
        process.stdin.flush()
        self._process = process


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


def _fields(raw: dict[str, Any], model: str) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    config = transformers_config(raw, model)
    if config.is_heterogeneous and any(config.to_dict()["per_layer_config"].values()):
        raise ModelError(f"{model} sets per_layer_config; this family's layers take no settings of their own.")
    of_its_class = set(dir(config)) - set(dir(PreTrainedConfig))
    names = {"model_type", *vars(config), *config.attribute_map, *of_its_class}
    found = {name: getattr(config, name) for name in names if not name.startswith("_") and hasattr(config, name)}
    return {name: value for name, value in found.items() if not callable(value)}


def main() -> None:
    raw = json.loads(sys.stdin.buffer.readline())
    sys.modules["torch"] = None  # type: ignore[assignment]
    print("\n" + json.dumps(_fields(raw, "The model"), default=str))  # on the last line, whatever imports printed


if __name__ == "__main__":
    main()
