"""Gives a command every engine flag, generated from `EngineOptions`."""

import functools
import inspect
import json
from collections.abc import Callable, Collection
from typing import Annotated, Any, get_args

import msgspec
import typer

from tokenloom.core.errors import ConfigError
from tokenloom.core.options import EngineOptions, value_type

EngineSettings = dict[str, Any]
Command = Callable[..., None]


def with_engine_flags(only: Collection[str] | None = None) -> Callable[[Command], Command]:
    """Replace the command's `settings: EngineSettings` parameter by flags; it gets the ones that the user gave."""
    fields = [
        field
        for field in msgspec.structs.fields(EngineOptions)
        if field.name != "model" and (only is None or field.name in only)
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            values = {field.name: _parse(field, arguments.pop(field.name)) for field in fields}
            command(settings={name: value for name, value in values.items() if value is not None}, **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own] + [_parameter(field) for field in fields]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


JSON_OPTIONS = {field.name for field in msgspec.structs.fields(EngineOptions) if value_type(field) is dict}


def _parameter(field: msgspec.structs.FieldInfo) -> inspect.Parameter:
    meta = get_args(field.type)[-1]
    flag = field.name.replace("_", "-")
    kind = value_type(field)
    option = typer.Option(
        f"--{flag}/--no-{flag}" if field.default is True else f"--{flag}",
        *meta.extra["short"],
        help=meta.description,
        show_default=False if field.default in (None, False) else str(field.default),
        rich_help_panel="Engine",
    )
    typed_as: dict[type, type] = {dict: str, list: list[str]}
    annotation = Annotated[typed_as.get(kind, kind) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _parse(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    if value is None or value_type(field) is not dict:
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ConfigError(f"--{field.name.replace('_', '-')} is not valid JSON: {error}.") from None
