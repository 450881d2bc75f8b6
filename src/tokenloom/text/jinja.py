"""Runs chat templates, in a sandbox: a template is a program from the checkpoint, and a request is its input."""

import functools
from collections.abc import Callable
from typing import Any

from tokenloom.core.errors import InvalidRequestError, ModelError
from tokenloom.text.sandbox import Sandbox, separate_budget

_MAX_PROMPT_CHARACTERS = 2**26
_COMPILING_SECONDS = 2.0  # once for each worker
_BASE_SECONDS = 0.25
_SECONDS_A_MESSAGE = 0.001  # some templates look at every later message for each call, and agents' sessions get long
_SECONDS_A_TOOL = 0.005
_MAX_SECONDS = 5.0


class TemplateRefusalError(InvalidRequestError):
    """A template raised an error."""


def run_template(source: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    """The rendered text. Raises TemplateRefusalError, OverBudgetError, or ModelError if the source is not Jinja."""
    tools = variables.get("tools") or ()
    seconds = min(_BASE_SECONDS + _SECONDS_A_MESSAGE * len(messages) + _SECONDS_A_TOOL * len(tools), _MAX_SECONDS)
    return str(_sandbox().call(source, messages, variables, seconds=seconds))


@functools.cache
def _sandbox() -> Sandbox:
    """One serves all templates, since it keeps nothing but compiled code."""
    return Sandbox(f"{__name__}:renderer")


def renderer() -> Callable[[str, list[dict[str, Any]], dict[str, Any]], str]:
    """The sandbox's service."""
    import jinja2
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(source: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        try:
            with separate_budget(_COMPILING_SECONDS):
                render_jinja_template([], chat_template=source)
            [text], _ = render_jinja_template([messages], chat_template=source, **variables)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except MemoryError:
            raise
        except Exception as error:  # a template can raise anything
            raise TemplateRefusalError(str(error).partition("\n")[0][:500]) from None
        if len(text) > _MAX_PROMPT_CHARACTERS:
            raise MemoryError
        return str(text)

    return render
