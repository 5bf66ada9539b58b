import pytest

from tests.wire.calls import Node


@pytest.fixture
def node():
    with Node() as node:
        yield node
