import pytest

from tests.contracts.world import shared_world


@pytest.fixture(params=[1, 2], ids=str)
def world(request):
    """Whatever a test does, the money must add up and match the ledger when it ends."""
    shared = shared_world(request.param)
    yield shared.go_to()
    shared.check_ledger()
