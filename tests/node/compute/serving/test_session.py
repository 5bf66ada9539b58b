from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tdml_node.compute.serving.credit import Credit
from tdml_node.compute.serving.session import ReplicaSession
from tests.serving.histories import SERVICE


@pytest.mark.parametrize("resigned", [{}, {"trainer": 0}])
def test_a_seat_that_has_resigned_works_in_no_further_window(resigned):
    session = SimpleNamespace(
        _service=SimpleNamespace(rows_per_window=100),
        remote=SimpleNamespace(spec=SimpleNamespace(recipe=SimpleNamespace(batch_size=4))),
        _credit=Credit(),
    )
    job = replace(SERVICE, resigned=resigned)
    ReplicaSession._enter(session, job, job.seat("trainer"), (1,))
    assert session._credit.take(1) == ("is not in an open window" if resigned else None)
