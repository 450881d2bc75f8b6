"""The `tokenloom` command. Heavy imports happen inside the command that needs them."""

import errno
import os
import sys
from typing import Annotated

import typer

from tokenloom import __version__
from tokenloom.cli import bench, chat, check, env, generate, kernels, onnx, plan, serve
from tokenloom.cli.printing import spelled_out
from tokenloom.cli.vllm_flags import VllmStyleCommand
from tokenloom.core.errors import TokenloomError
from tokenloom.core.logs import log_to_stderr

app = typer.Typer(
    help="Run open language models near the hardware's limit.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=serve.ServeCommand)(serve.serve)
app.command(cls=VllmStyleCommand)(chat.chat)
app.command(cls=VllmStyleCommand)(generate.generate)
app.command()(plan.plan)
app.command()(check.check)
app.add_typer(bench.app, name="bench")
app.add_typer(kernels.app, name="kernels")
app.add_typer(onnx.app, name="onnx")
app.command()(env.env)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(__version__)
        raise typer.Exit()


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", "-v", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    log_to_stderr()
    try:
        app(prog_name="tokenloom")
    except TokenloomError as error:
        _fail(str(error))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        _fail(f"{error.filename or 'The output'} cannot be written: {error.strerror}.")


def _fail(message: str) -> None:
    print("error:", spelled_out(message, keep="\n"), file=sys.stderr)
    sys.exit(1)
