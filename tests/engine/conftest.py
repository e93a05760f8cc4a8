import logging

import pytest

from saliq.engine.runners.fused import path


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def passes(caplog):
    """The number of tokens in each pass of a fast path, as its log tells them."""
    seen, handler = [], logging.Handler()
    handler.emit = lambda record: seen.append(record.args[0])
    caplog.set_level(logging.DEBUG, path.logger.name)
    path.logger.addHandler(handler)
    yield seen
    path.logger.removeHandler(handler)
