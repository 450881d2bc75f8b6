# ruff: noqa: F401, F811  (fixtures are imported)
import io
import sys

import pytest

from tests.text.conftest import engine, toy_folder
from tokenloom.cli.main import app
from tokenloom.core.errors import InvalidRequestError


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def chat(engine, toy_folder, monkeypatch):
    def run(stdin, *flags):
        monkeypatch.setattr(sys, "stdin", stdin)
        app(["chat", str(toy_folder), *flags], standalone_mode=False)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_piped_text_is_one_message_and_only_the_answer_goes_to_stdout(chat, engine, capsys, encoding):
    engine.will_say("<think>Hm.</think>[bold]Yes[/bold] \x1b[0m")
    chat(io.TextIOWrapper(io.BytesIO("Zwei\r\nZeilen é\r\n".encode(encoding))), "--system", "Be brief.")
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nZwei\nZeilen é<|im_end|>" in engine.prompt()
    assert capsys.readouterr() == ("[bold]Yes[/bold] \x1b[0m\n", "Hm.\n\n")


def test_an_empty_pipe_is_refused(chat):
    with pytest.raises(InvalidRequestError, match="empty"):
        chat(io.TextIOWrapper(io.BytesIO(b"\n")))


def test_a_conversation_keeps_its_history_until_cleared_and_survives_a_message_that_is_too_long(chat, engine, capsys):
    engine.will_say("One.", "Two.", "Three.")
    chat(Terminal(io.BytesIO(b"first\n" + b"." * 5000 + b'\n"""two\nlines"""\n/clear\nthird\n')))
    assert "first<|im_end|>\n<|im_start|>assistant\nOne.<|im_end|>\n<|im_start|>user\ntwo\nlines<" in engine.prompt(1)
    assert "third" in engine.prompt(2) and "first" not in engine.prompt(2)
    assert "maximum context length" in capsys.readouterr().err


def test_a_terminal_is_not_sent_the_models_control_characters(chat, engine, monkeypatch):
    engine.will_say("a\x1b[2Jb")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal(io.BytesIO(), encoding="utf-8"))
    chat(io.TextIOWrapper(io.BytesIO(b"Hi")))
    assert terminal.buffer.getvalue() == b"a\\x1b[2Jb\n"
