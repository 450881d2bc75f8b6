"""`tokenloom generate`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenloom.cli import sampling_flags as flags
from tokenloom.cli.engine_flags import EngineSettings, with_engine_flags
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import DEFAULT_MODEL, engine_options
from tokenloom.core.sampling_params import SamplingParams


@with_engine_flags()
def generate(
    settings: EngineSettings,
    model: flags.Model = DEFAULT_MODEL,
    prompt: Annotated[str | None, typer.Option(help="A text to continue. No chat template is applied.")] = None,
    input_path: Annotated[Path | None, typer.Option("--input", help="Requests as JSON Lines; - is stdin.")] = None,
    output_path: Annotated[
        Path | None, typer.Option("--output", help="Where the results go. A second run resumes. Default: stdout.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The longest reply. Default: 256 for a prompt; a chat runs until it stops.")
    ] = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    stop: flags.Stop = None,
) -> None:
    """Continue a prompt, or work through a file of requests."""
    if (prompt is None) == (input_path is None):
        raise ConfigError("Give either --prompt TEXT or --input FILE.jsonl.")
    if output_path is not None and input_path is None:
        raise ConfigError("--output goes with --input. To keep a prompt's continuation, redirect stdout.")
    sampling: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop or None,
    }
    sampling = {name: value for name, value in sampling.items() if value is not None}
    from tokenloom.cli.batch_input import PROMPT_MAX_TOKENS

    for_prompt: dict[str, Any] = {"max_tokens": PROMPT_MAX_TOKENS, **sampling}
    params = SamplingParams(**for_prompt)  # checks the flags before any load
    if input_path is not None:
        from tokenloom.cli.batch import run_batch

        raise typer.Exit(0 if run_batch(model, settings, sampling, input_path, output_path) else 1)

    from tokenloom.cli.terminal import stream_reply
    from tokenloom.session.session import Request, command_session

    with command_session(engine_options(model, **settings)) as session:
        stream_reply(session, session.prepare(Request([prompt or ""], params)))
