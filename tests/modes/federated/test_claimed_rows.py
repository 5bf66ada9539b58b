from types import SimpleNamespace

import pytest
import torch.nn.functional as F

from tdml.modes.federated.mode import Federated
from tdml.training.updates import Update
from tests.end_to_end.jobs import small_job
from tests.training.harness import Trial


@pytest.mark.parametrize(
    ("loss", "claim", "least"),
    [
        (lambda out, y: F.cross_entropy(out, y, reduction="none").mean(), "rows", 1),
        (F.cross_entropy, "count", 0),
    ],
)
def test_a_claim_buys_at_most_twice_the_median_weight(loss, claim, least):
    claims = {0: 100, 1: 150, 2: 10**30, 3: -5, 4: 120}
    context = SimpleNamespace(
        spec=Trial(small_job(train="clinics", loss=loss)).spec,
        group=lambda pipeline: [SimpleNamespace(address=pipeline)],
    )
    deliveries = {n: SimpleNamespace(update=Update({}, **{claim: v})) for n, v in claims.items()}
    weights = Federated.combiner_type(context, None).weights(deliveries, claims)
    assert weights == {0: 100, 1: 150, 2: 240, 3: least, 4: 120}
