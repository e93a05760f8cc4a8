import pytest
from runtime.checkpoints import save_packed
from serving.servers import serving
from serving.styles import HERMES, serving_in
from tiny_vlm import save_tiny_vlm


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny")
    save_packed(path)
    return path


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp("seeing"), "qwen2_5_vl")


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder) as served:
        yield served


@pytest.fixture(scope="module")
def seeing(seeing_folder):
    with serving(seeing_folder, context=1024) as served:
        yield served


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    with serving_in(HERMES, tmp_path_factory.mktemp("hermes")) as served:
        yield served
