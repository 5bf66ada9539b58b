import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def _unpin_numerics():
    """An inline executor pins threads and algorithms, which other tests must not see."""
    threads, pinned = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(pinned)
