import pytest

from tests.contracts.world import shared_world


@pytest.fixture
def world():
    """Whatever a test does, the money must add up and match the ledger when it ends."""
    yield shared_world().go_to()
    shared_world().check_ledger()
