"""What a config means, by transformers' own classes, so that every default and old spelling means what it does there.

Importing those classes takes about as long as importing torch, and several times that where they find torch and
import its compiler. So a start leaves them to a process that is shown no torch, and gets the config's attributes back.
"""

import contextlib
import copy
import json
import logging
import subprocess
import sys
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenloom.core.errors import ModelError, one_line
from tokenloom.parallel.launch import start_module

logger = logging.getLogger(__name__)

# Built-in families that the oldest supported transformers lacks, and a version that has them.
_KNOWN_IN = {"qwen4_text": "5.27.1", "qwen4_moe_text": "5.27.1"}
_NESTED = "__config__"  # in JSON, the one key of an object that stands for a config


def transformers_config(raw: dict[str, Any], model: str, overridden: Sequence[str] = ()) -> Any:
    """transformers' config object. This is the one place where a config is interpreted."""
    from transformers import CONFIG_MAPPING, __version__

    model_type = raw.get("model_type")
    if model_type == "mistral" and "layer_types" in raw:
        model_type = "ministral"
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        known_in = _KNOWN_IN.get(str(model_type))
        remedy = f" Version {known_in} does: pip install 'transformers>={known_in}'." if known_in else ""
        raise ModelError(
            f"{model} has the model_type {model_type!r}, which transformers {__version__} does not know.{remedy}"
        )
    kind = CONFIG_MAPPING[model_type]
    # Some settings have two names. The one that was overridden counts.
    meant = {kind.attribute_map.get(name, name) for name in overridden}
    raw = {
        name: value
        for name, value in raw.items()
        if name in overridden or kind.attribute_map.get(name, name) not in meant
    }
    try:
        return kind.from_dict(copy.deepcopy(raw))  # it edits nested objects
    except Exception as error:
        raise ModelError(f"The config of {model} is not valid: {one_line(error)}") from None


class ConfigAttributes:
    """The attributes of a transformers config, nested configs included, without its methods.

    As there, a setting that differs by layer is read from `per_layer_config[layer]`, and only from there.
    """

    def __init__(self, model: str, attributes: dict[str, Any], by_layer: dict[str, dict[str, Any]]) -> None:
        self._model, self._attributes = model, attributes
        self._by_layer = {int(layer): settings for layer, settings in by_layer.items()}
        self._differing = {name for settings in by_layer.values() for name in settings}
        vars(self).update({name: value for name, value in attributes.items() if name not in self._differing})

    @cached_property
    def per_layer_config(self) -> list["ConfigAttributes"]:
        layers = range(self._attributes["num_hidden_layers"])
        return [ConfigAttributes(self._model, self._attributes | self._by_layer.get(layer, {}), {}) for layer in layers]

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_differing", ()):
            raise ModelError(f"{self._model} sets {name} in per_layer_config; this family has one for all layers.")
        raise AttributeError(f"The config has no attribute {name!r}.")


class ConfigReader:
    """Reads a config's attributes. The work begins when this is made, and is done in this process if transformers is
    already imported here."""

    def __init__(self, raw: dict[str, Any], model: str, overridden: Sequence[str] = ()) -> None:
        self._model, self._request = model, json.dumps([raw, model, overridden])
        self._process = None if "transformers.configuration_utils" in sys.modules else self._start()

    def result(self) -> ConfigAttributes:
        def revive(found: dict[str, Any]) -> Any:
            return ConfigAttributes(self._model, *found[_NESTED]) if _NESTED in found else found

        answer = json.loads(_answer(self._request) if self._process is None else self._wait(), object_hook=revive)
        if isinstance(answer, str):
            raise ModelError(answer)
        return answer

    def _start(self) -> subprocess.Popen[bytes]:
        quiet, pipe = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}, subprocess.PIPE  # or it advises to install torch
        try:
            process = start_module(__name__, [], quiet, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            raise self._failure(one_line(error)) from None
        weakref.finalize(self, _end, process)
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # it has died, and `_wait` says of what
            process.stdin.write(f"{self._request}\n".encode())
            process.stdin.flush()
        return process

    def _wait(self) -> bytes:
        assert self._process is not None
        printed, logged = self._process.communicate()
        messages = logged.decode(errors="replace").splitlines()
        if self._process.returncode or not printed:  # with SIGCHLD ignored, every code reads as 0
            raise self._failure(messages[-1] if messages else f"exit code {self._process.returncode}")
        for message in messages:
            logger.warning("%s", message)
        return printed.splitlines()[-1]

    def _failure(self, reason: str) -> ModelError:
        return ModelError(
            f"The process that reads the config of {self._model} failed: {reason}. "
            "After `from transformers import AutoConfig`, a program needs no such process."
        )


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


def _answer(request: str) -> str:
    """JSON: the config's attributes, or the message of an error."""
    try:
        return json.dumps(transformers_config(*json.loads(request)), default=_as_json)
    except ModelError as error:
        return json.dumps(str(error))


def _as_json(value: Any) -> Any:
    from transformers import PreTrainedConfig

    if not isinstance(value, PreTrainedConfig):
        return str(value).removeprefix("torch.")
    by_layer = value.to_dict()["per_layer_config"] if value.is_heterogeneous else {}
    if any(settings.get("skip") for settings in by_layer.values()):
        raise ModelError("The config's per_layer_config skips parts of layers, which is not supported.")
    config = copy.copy(value)
    config.per_layer_config = None  # so that every attribute can be read
    of_its_class = set(dir(config)) - set(dir(PreTrainedConfig))
    names = {"model_type", *vars(config), *config.attribute_map, *of_its_class}
    try:
        found = {name: getattr(config, name) for name in names if not name.startswith("_") and hasattr(config, name)}
    except (ValueError, LookupError) as error:  # some settings are checked only by a property that derives from them
        raise ModelError(f"The config is not valid: {one_line(error)}") from None
    return {_NESTED: [{name: value for name, value in found.items() if not callable(value)}, by_layer]}


def main() -> None:
    request = sys.stdin.buffer.readline().decode()
    sys.modules["torch"] = None  # type: ignore[assignment]
    print("\n" + _answer(request))  # on the last line, whatever imports printed


if __name__ == "__main__":
    main()
