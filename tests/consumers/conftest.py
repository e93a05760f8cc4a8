import os
import sys
from pathlib import Path

import pytest
import torch
from consumers.engines import INSTALLED, Engine, Transformers
from conversion.samples import quantized

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def pytest_collection_modifyitems(config, items):
    """These run only when their marker is asked for. Then a missing engine is a failure."""
    if "consumers" not in config.option.markexpr:
        here = [item for item in items if Path(__file__).parent in item.path.parents]
        config.hook.pytest_deselected(items=here)
        items[:] = [item for item in items if item not in here]


@pytest.fixture(scope="session")
def real_result(tmp_path_factory):
    return quantized(tmp_path_factory.mktemp("real"), REAL_MODEL, device="cpu")


@pytest.fixture(scope="session")
def real_mixture(tmp_path_factory):
    return quantized(tmp_path_factory.mktemp("mixture"), REAL_MIXTURE, device="cpu")


def running_vllm(folders, plugins):
    """With a GPU, that of this environment or of VLLM_PYTHON's. Otherwise the CPU build."""
    usual = sys.executable if torch.cuda.is_available() else INSTALLED / "vllm/bin/python"
    python = os.environ.get("VLLM_PYTHON", usual)
    engine = Engine(python, "load_vllm.py", folders, VLLM_PLUGINS=plugins)
    yield engine
    engine.close()


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    yield from running_vllm(tmp_path_factory, plugins="")


@pytest.fixture(scope="module")
def vllm_with_plugin(tmp_path_factory):
    yield from running_vllm(tmp_path_factory, plugins="saliq")


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    engine = Transformers(tmp_path_factory)
    yield engine
    engine.close()
