"""Reads a command line as `vllm serve` spells it, and hands the command's own parser ours."""

import contextlib
import json
import re
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from typer.core import TyperCommand

from tokenloom.cli.engine_flags import JSON_OPTIONS
from tokenloom.cli.text_input import decode_text
from tokenloom.core.errors import ConfigError
from tokenloom.core.vllm_options import log_ignored, translate

SHORT_FLAGS = {
    "-q": "quantization",
    "-ep": "enable_expert_parallel",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-O": "optimization_level",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-asc": "api_server_count",
    "-pp": "pipeline_parallel_size",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-n": "nnodes",
    "-r": "node_rank",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpl": "data_parallel_size_local",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
}
_FLAG = re.compile(r"--?[A-Za-z]")  # and not a negative number


class _Option(NamedTuple):
    """One of the command's own."""

    flag: str
    negation: str | None = None
    is_switch: bool = False
    is_repeated: bool = False


class VllmStyleCommand(TyperCommand):
    """A command that also takes underscores, dotted keys, several values after a flag, `--model` and `--config`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if {"--help", "--"} & set(args):
            return super().parse_args(ctx, args)
        options, short_flags = {}, dict(SHORT_FLAGS)
        for parameter in self.params:
            if parameter.param_type_name == "option":
                flag, *others = parameter.opts
                negation = next(iter(parameter.secondary_opts), None)
                is_switch = getattr(parameter, "is_flag", False)
                options[_name(flag)] = _Option(flag, negation, is_switch, parameter.multiple)
                short_flags |= dict.fromkeys(others, _name(flag))

        models, settings = _read_flags(args, options, short_flags)
        if (config := settings.pop("config", None)) is not None:
            settings = _read_config(Path(str(config))) | settings
        if (model := settings.pop("model", None)) is not None and not models:
            models = [str(model)]
        ours, ctx.meta["ignored"] = translate(settings, options, as_flags=True)
        flags = [word for name, value in ours.items() for word in _spell(options[name], value)]
        return super().parse_args(ctx, [*flags, "--", *models])

    def invoke(self, ctx: Any) -> Any:
        log_ignored(ctx.meta.get("ignored", []))
        return super().invoke(ctx)


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _read_flags(
    args: list[str], options: Mapping[str, _Option], short_flags: Mapping[str, str]
) -> tuple[list[str], dict[str, Any]]:
    """The positional arguments, and each flag's value by its option's name."""
    positional: list[str] = []
    settings: dict[str, Any] = {}
    rest = deque(re.sub(r"^-O(\d)$", r"-O=\1", arg) for arg in args)
    while rest:
        if not _FLAG.match(arg := rest.popleft()):
            positional.append(arg)
            continue
        flag, has_value, value = arg.partition("=")
        flag, *keys = flag.split(".")
        name, values = short_flags.get(flag) or _name(flag), [value] if has_value else []
        if name.startswith("no_") and name not in options:
            settings[name.removeprefix("no_")] = False
            continue
        option = options.get(name, _Option(flag) if name in ("model", "config") else None)
        if option is not None and not option.is_switch and not values:
            if not rest:
                raise ConfigError(f"{flag} needs a value.")
            values.append(rest.popleft())
        # Before the model is named, a further word could be the model.
        if not has_value and (option is None or (option.is_repeated and (positional or "model" in settings))):
            while rest and not _FLAG.match(rest[0]):
                values.append(rest.popleft())
        if keys:
            settings[name] = _with_key(settings.get(name), keys, _as_json(values[0]) if values else True)
        elif option is not None and option.is_repeated:
            settings[name] = [*settings.get(name, ()), *values]
        elif not values:
            settings[name] = True
        elif option is None or option.is_switch or name in JSON_OPTIONS:
            given, earlier = _as_json(values[0]), settings.get(name)
            settings[name] = earlier | given if isinstance(earlier, dict) and isinstance(given, dict) else given
        else:
            settings[name] = values[0]
    return positional, settings


def _as_json(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    return text


def _with_key(mapping: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    mapping = mapping if isinstance(mapping, dict) else {}
    return mapping | {keys[0]: _with_key(mapping.get(keys[0]), keys[1:], value)}


def _read_config(path: Path) -> dict[str, Any]:
    """A YAML file of options. Flags on the command line come before it."""
    try:
        content = yaml.safe_load(decode_text(path.read_bytes(), str(path))) or {}
    except OSError as error:
        raise ConfigError(f"--config {path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"--config {path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"--config {path} must map options to their values, as in `port: 8000`.")
    settings: dict[str, Any] = {}
    for flag, value in content.items():
        flag, *keys = str(flag).split(".")
        name = _name(flag)
        if name.startswith("no_"):
            settings |= {name.removeprefix("no_"): False} if value else {}
        else:
            is_json_text = isinstance(value, str) and value.lstrip().startswith("{") and name != "chat_template"
            settings[name] = _with_key(settings.get(name), keys, _as_json(value) if is_json_text else value)
    return settings


def _spell(option: _Option, value: Any) -> list[str]:
    if value is None:
        return []
    if option.is_switch:
        if not isinstance(value, bool):
            raise ConfigError(f"{option.flag} is on or off, and takes no value such as {value!r}.")
        return [option.flag] if value else [option.negation] if option.negation else []
    values = value if option.is_repeated and isinstance(value, list) else [value]
    return [f"{option.flag}={json.dumps(one) if isinstance(one, dict | list) else one}" for one in values]
