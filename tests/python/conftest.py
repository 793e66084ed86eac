import pytest

import onnxgrad as og


@pytest.fixture
def two_threads():
    """An arena holds each thread's scratch, so its size would depend on the machine."""
    og.set_threads(2)
    yield
    og.set_threads(0)
