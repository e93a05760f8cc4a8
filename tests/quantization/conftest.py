import pytest
from crashes import Stored
from runs import quantize, weight_bytes
from tiny import save_tiny


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """Three blocks of a Llama. No test may change it."""
    return save_tiny(tmp_path_factory.mktemp("source"), num_hidden_layers=3)


@pytest.fixture(scope="package")
def finished(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    quantize(source, out)
    return out


@pytest.fixture(scope="package")
def unbroken(finished):
    return weight_bytes(finished)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def interrupt():
    """Leave a run unfinished after so many blocks. Returns its `on_block`, which lists them."""

    def run(source, out, blocks=2, **options):
        solved = Stored(after=blocks)
        with pytest.raises(KeyboardInterrupt):
            quantize(source, out, on_block=solved, **options)
        return solved

    return run
