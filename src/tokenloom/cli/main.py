"""The `tokenloom` command. Heavy imports happen inside the command that needs them."""

import errno
import os
import sys

import typer

from tokenloom.cli import bench, chat, env, generate, kernels, onnx, plan, serve
from tokenloom.cli.printing import spelled_out
from tokenloom.core.errors import TokenloomError
from tokenloom.core.logs import log_to_stderr

app = typer.Typer(
    help="Run open language models near the hardware's limit.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(chat.chat)
app.command()(generate.generate)
app.command()(plan.plan)
app.add_typer(bench.app, name="bench")
app.add_typer(kernels.app, name="kernels")
app.add_typer(onnx.app, name="onnx")
app.command()(env.env)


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
