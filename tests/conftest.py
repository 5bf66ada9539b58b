import gc
import logging
import os
import random
import sys
from pathlib import Path

import hypothesis
import pytest

# Read when PyTorch is imported. An OpenMP thread that spins takes a core from the tests beside it.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ["TDML_CACHE_DIR"] = ""  # Never the user's own. A test of the cache names a folder.
# Daemons and workers import tests too, and must find our `benchmarks` before a library's.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)

pytest.register_assert_rewrite("tests.end_to_end.networks")
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--anvil", action="store_true", help="Run local networks on anvil.")


def pytest_configure(config):
    if config.getoption("--anvil"):
        from tests.end_to_end.networks import QuickNetwork

        QuickNetwork.on_anvil = True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """No test's inputs depend on chance, or on the tests before it."""
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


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


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave millions of objects that never die, which each full collection would visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_finish():
    # Given a handler, as pytest gives every logger that does not propagate, export runs far slower.
    trace = logging.getLogger("torch.__trace")
    trace.propagate = True
    trace.setLevel(logging.WARNING)
