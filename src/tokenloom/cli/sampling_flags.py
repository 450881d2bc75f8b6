"""The sampling flags of `chat` and `generate`."""

from typing import Annotated

import typer

_PANEL = "Sampling (by default, as the model's generation_config.json says)"

Model = Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")]
Temperature = Annotated[float | None, typer.Option(help="0 always takes the likeliest token.", rich_help_panel=_PANEL)]
TopP = Annotated[float | None, typer.Option(help="Keep this much of the probability.", rich_help_panel=_PANEL)]
TopK = Annotated[int | None, typer.Option(help="Keep this many of the likeliest tokens.", rich_help_panel=_PANEL)]
MinP = Annotated[
    float | None, typer.Option(help="Keep tokens this likely, relative to the top.", rich_help_panel=_PANEL)
]
RepetitionPenalty = Annotated[float | None, typer.Option(help="Above 1 discourages repeats.", rich_help_panel=_PANEL)]
Stop = Annotated[list[str] | None, typer.Option(help="End at this text. May be repeated.", rich_help_panel=_PANEL)]
