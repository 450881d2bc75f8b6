import pytest

from tests.server.harness import scripted_server
from tests.text.conftest import toy_folder  # noqa: F401


@pytest.fixture(scope="session")
def shared_server(toy_folder):  # noqa: F811
    with scripted_server(toy_folder) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.engine.reset()
