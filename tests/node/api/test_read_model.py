from functools import partial

import pytest

from tdml.chain.disk.history import History
from tdml_node.api.read_model import ReadModelBuilder
from tdml_node.api.schemas import Deployment
from tdml_node.api.store import EventStore
from tests.chain.fixtures import short_memory  # noqa: F401
from tests.chain.histories import blocks_of, branches, check_every_block, check_random_walk
from tests.contracts.world import shared_world

pytestmark = pytest.mark.usefixtures("short_memory")


def builder_for(version):
    reader = shared_world(version).reader
    deployment = Deployment(reader.address, reader.registry, version, "ETH", 18)
    return partial(ReadModelBuilder, reader.address, [deployment])


@pytest.mark.exhaustive
@pytest.mark.parametrize("version", [1, 2])
def test_a_restored_or_rewound_read_model_equals_a_fresh_one_at_every_block(version, tmp_path):
    check_every_block(branches(version)[0], builder_for(version), partial(EventStore, tmp_path))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 6))]
)
def test_reorgs_and_restarts_leave_the_index_that_one_reading_gives(seed, tmp_path):
    def rows(history):
        for logs, cursor in blocks_of(branches(2)[0]):
            if cursor.block > history.cursor.block:
                history.extend(logs, cursor)
        history.save()
        tables = (f"SELECT * FROM {table} ORDER BY position, 1" for table in EventStore.POSITIONED)
        return [history.store._reader.execute(query).fetchall() for query in tables]

    (fresh := tmp_path / "fresh").mkdir()
    new_builder = builder_for(2)
    check_random_walk(branches(2), new_builder, partial(EventStore, tmp_path), seed, 30)
    used = History(EventStore(tmp_path), new_builder)
    original = {cursor for _, cursor in blocks_of(branches(2)[0])}
    used.rewind(used.trail.fork_point(original.__contains__).block)
    assert rows(used) == rows(History(EventStore(fresh), new_builder))
