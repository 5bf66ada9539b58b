from types import SimpleNamespace

from tdml.modes.federated.mode import Federated
from tdml.training.updates import Update


def test_a_claimed_row_count_buys_at_most_twice_the_median_weight():
    claims = {0: 100, 1: 150, 2: 10**30, 3: -5, 4: 120}
    context = SimpleNamespace(
        group=lambda pipeline: [SimpleNamespace(address=pipeline)],
    )
    deliveries = {n: SimpleNamespace(update=Update({}, rows)) for n, rows in claims.items()}
    weights = Federated.combiner_type(context, None).weights(deliveries, claims)
    assert weights == {0: 100, 1: 150, 2: 240, 3: 1, 4: 120}
