import pytest

pytest.register_assert_rewrite("tests.end_to_end.networks")


@pytest.fixture(scope="session")
def network():
    """An honest network that tests share. A test that harms nodes starts its own."""
    from tests.end_to_end.networks import QuickNetwork

    with QuickNetwork(servers=4, trainers=4) as running:
        yield running


@pytest.fixture(scope="session")
def client(network):
    return network.client()
