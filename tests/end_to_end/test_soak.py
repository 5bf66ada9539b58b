import pytest

from benchmarks.soak import faulty_jobs
from tests.end_to_end.networks import QuickNetwork


@pytest.mark.slow
@pytest.mark.exhaustive
def test_kills_and_flipped_bits_cost_no_honest_node_anything():
    with QuickNetwork(servers=2, trainers=4) as network:
        tally = faulty_jobs(network, seat_rounds=60, seed=0, rounds=6)
        assert not tally.harm
    assert tally.seat_rounds >= 60
    assert {kind.split()[0] for kind in tally.flips} == {"trainer", "server", "validator"}
