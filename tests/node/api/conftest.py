import pytest

from tests.chain.anvil import running_anvil
from tests.chain.devchain import DevChain
from tests.node.api.gallery import Gallery
from tests.node.api.live import Api, LateWorld, LiveWorld, UpgradedWorld


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    """Shared, so a test may add to it only what no other test counts: an owner's `admit`."""
    with DevChain(tmp_path_factory.mktemp("chain")) as chain:
        world = LiveWorld(chain.url)
        world.play_history()
        yield world


@pytest.fixture(scope="session")
def shared_api(history, tmp_path_factory):
    with Api(history, tmp_path_factory.mktemp("api")) as api:
        yield api


def _through_an_upgrade(kind, tmp_path_factory):
    with DevChain(tmp_path_factory.mktemp("chain")) as chain:
        world = kind(chain.url)
        with Api(world, tmp_path_factory.mktemp("api")) as api:
            api.synced()
            world.play_history()
            yield api.synced()


@pytest.fixture(scope="session")
def upgraded(tmp_path_factory):
    """An API that was given the address of version 1, and ran through the upgrade."""
    yield from _through_an_upgrade(UpgradedWorld, tmp_path_factory)


@pytest.fixture(scope="session")
def late(tmp_path_factory):
    yield from _through_an_upgrade(LateWorld, tmp_path_factory)


@pytest.fixture(scope="session")
def gallery(tmp_path_factory):
    """An API whose `world.numbers` names a job of each mode, ruling and ending."""
    with (
        running_anvil("--accounts", "1") as url,
        Api(Gallery(url), tmp_path_factory.mktemp("api")) as api,
    ):
        yield api.synced()


@pytest.fixture
def api(shared_api):
    return shared_api.synced()
