import pytest

from tests.rpc.calls import Node


@pytest.fixture
def node():
    with Node() as node:
        yield node
