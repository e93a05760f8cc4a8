import shutil

import pytest
from publishing.stand_in import stand_in
from runs import quantize
from tiny import save_tiny


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """For every test here, so that none can reach a real one."""
    with stand_in(monkeypatch) as served:
        yield served


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    """A source without a card. No test may change it."""
    return save_tiny(tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="session")
def made(bare, tmp_path_factory):
    quantize(bare, out := tmp_path_factory.mktemp("made"), effort="rtn")
    return out


@pytest.fixture
def result(made, tmp_path):
    return shutil.copytree(made, tmp_path / "result")
