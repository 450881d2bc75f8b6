import pytest
from PIL import ImageFile

from tests.media.samples import write_seeing_toy


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    return write_seeing_toy(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def decodings(monkeypatch):
    """The size of each file that Pillow decodes in this process."""
    sizes, prepare = [], ImageFile.ImageFile.load_prepare

    def counting(image):
        sizes.append(image.size)
        prepare(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", counting)
    return sizes
