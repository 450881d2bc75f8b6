import pytest

from tests.text.scripted_engine import ScriptedEngine
from tests.text.toy_model import write_toy_model


@pytest.fixture(scope="session")
def toy_folder(tmp_path_factory):
    return write_toy_model(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def engine(toy_folder, monkeypatch):
    """The engine that `LLM` and the commands get in this test."""
    scripted = ScriptedEngine(toy_folder)
    monkeypatch.setattr("tokenloom.workers.start.start_engine", lambda options, separate_process: scripted)
    return scripted
