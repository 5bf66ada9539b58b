import pytest

from tests.chain.fixtures import dev_url  # noqa: F401
from tests.node.devchain.wallets import User


@pytest.fixture
def user(dev_url):  # noqa: F811
    return User(dev_url)
