"""Warnings of the ways in which a job would not match the user's loop."""

import warnings

import pytest

from tdml.core.blobs import DiscardedBlobs
from tdml_client.preparation import Target, prepare
from tests.end_to_end.jobs import small_job


@pytest.mark.parametrize(
    ("settings", "warned"),
    [
        ({"compression": "sparse:0.1", "rounds": 19}, True),
        ({"compression": "sparse", "rounds": 20}, False),
        ({"compression": "sparse", "mode": "gradient"}, False),
        ({"compression": "int8"}, False),
    ],
    ids=str,
)
def test_a_sparse_job_with_too_few_rounds_to_send_its_changes_is_warned(settings, warned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        prepare(small_job(**settings), Target(2, execution_version=2), lambda _: DiscardedBlobs())
    assert any("still unsent" in str(each.message) for each in caught) == warned
