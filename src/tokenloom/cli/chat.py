"""`tokenloom chat`"""

import contextlib
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tokenloom.cli import sampling_flags as flags
from tokenloom.cli.engine_flags import EngineSettings, with_engine_flags
from tokenloom.core.errors import ContextLengthError, InvalidRequestError
from tokenloom.core.options import DEFAULT_MODEL, EngineOptions, engine_options
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.text.conversation import Chat, Message
from tokenloom.text.messages import read_content

_HELP = 'Ctrl-C stops a reply, /clear starts anew, /exit or Ctrl-D leaves. Put several lines between """ and """.'


@with_engine_flags()
def chat(
    settings: EngineSettings,
    model: flags.Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(help="A picture for the first message: a file or a URL. May be repeated.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply. Default: until the model stops.")] = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    stop: flags.Stop = None,
) -> None:
    """Chat in the terminal. A piped text is taken as one message, and answered once."""
    from tokenloom.cli.terminal import stream_reply
    from tokenloom.cli.text_input import decode_text
    from tokenloom.session.session import Request, command_session

    if temperature is None and model == DEFAULT_MODEL:
        temperature = 0.2  # its config names none, and so small a model rambles at 1
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        stop=stop,
    )
    piped = None if sys.stdin.isatty() else decode_text(sys.stdin.buffer.read(), "The piped text").rstrip().lstrip("\n")
    if piped == "":
        raise InvalidRequestError("The piped text is empty. Pipe a message in, or run this in a terminal.")
    opening = [Message("system", system)] if system else []
    options = engine_options(model, **settings)
    pictures = _read_pictures(image or [], options)
    with command_session(options) as session:
        if pictures and not session.pictures.are_taken:
            raise InvalidRequestError(f"--image is not supported: {session.engine.info.no_pictures}.")

        def answer(messages: list[Message]) -> None:
            """Adds the reply to the messages, as far as it came."""
            replies = session.prepare(Request([Chat(messages=messages)], params))
            try:
                stream_reply(session, replies)
            finally:
                messages.append(Message("assistant", replies[0].joined("text"), replies[0].joined("reasoning")))

        if piped is None:
            _converse(opening, pictures, answer)
        else:
            answer([*opening, read_content("user", [*pictures, piped])])


def _read_pictures(names: list[str], options: EngineOptions) -> list[dict[str, Any]]:
    """As content parts. They are read once, before the model loads, so a file may change during the chat."""
    from tokenloom.media.sources import PictureSources, url_or_path

    files = PictureSources(options).load(list(map(url_or_path, names)))
    return [{"type": "image", "image": file.data} for file in files]


def _converse(opening: list[Message], pictures: list[dict[str, Any]], answer: Callable[[list[Message]], None]) -> None:
    """The pictures go with the first message, and again with the first after /clear."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() line editing and history)
    print(_HELP, file=sys.stderr)
    history = list(opening)
    while (text := _read_message()) not in ("/exit", "/quit"):
        if text == "/clear":
            history = list(opening)
        elif text:
            longer = [*history, read_content("user", [*pictures, text] if history == opening else text)]
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    answer(longer)
            except InvalidRequestError as error:
                hint = " /clear starts anew." if isinstance(error, ContextLengthError) else ""
                print(f"error: {error}{hint}", file=sys.stderr)
            if longer[-1].role == "assistant":
                history = longer


def _read_message() -> str:
    try:
        text = input("\n> ").strip()
        if not text.startswith('"""'):
            return text
        while len(text) < 6 or not text.rstrip().endswith('"""'):
            text += "\n" + input("… ")
        return text.rstrip()[3:-3].strip("\n")
    except (EOFError, KeyboardInterrupt):
        print()
        return "/exit"
