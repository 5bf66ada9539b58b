import pytest

from tests.chain.fixtures import anvil, anvil_url, chain, dev, dev_url  # noqa: F401
from tests.node.devchain.wallets import User


@pytest.fixture
def user(dev_url):  # noqa: F811
    return User(dev_url)
