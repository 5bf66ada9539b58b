import math
import random

import pytest

from tdml.chain.reading.trail import Cursor, Trail

BLOCKS = 20_000


@pytest.fixture(scope="module")
def trail():
    trail = Trail(Cursor(-1))
    for block in range(BLOCKS):
        trail.add((), Cursor(block, hex(block)))
    return trail


@pytest.mark.parametrize(
    "depth", [0, 1, 2, 63, 64, *random.Random(0).sample(range(BLOCKS), 8), BLOCKS - 1, BLOCKS]
)
def test_a_fork_of_any_depth_is_found_in_few_calls_and_little_is_read_again(trail, depth):
    asked, fork = [], BLOCKS - 1 - depth
    found = trail.fork_point(lambda cursor: asked.append(cursor) or cursor.block <= fork)
    assert 0 <= fork - found.block <= (0 if depth < 64 else depth / 4)
    assert len(asked) <= 2 * math.log2(min(depth, 256) + 1) + 2
    assert len(list(trail)) < 256
