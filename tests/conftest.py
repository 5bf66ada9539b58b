import logging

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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and hasattr(shared := item.funcargs.get("network"), "complaints"):
        report.sections.append(("The shared network's logs", shared.complaints()))
    return report


def pytest_collection_finish():
    # Given a handler, as pytest gives every logger that does not propagate, export runs far slower.
    trace = logging.getLogger("torch.__trace")
    trace.propagate = True
    trace.setLevel(logging.WARNING)
