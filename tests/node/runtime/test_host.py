import pytest

from tdml_node.runtime.host import stakes_due


@pytest.mark.parametrize(
    ("held", "real", "play"),
    [
        ([None], [100], [100]),
        ([70], [100], [100]),
        ([None, None], [0, 100], [50, 50]),
        ([100, None], [0, 0], [0, 50]),  # the owner has upgraded, and the operator has not
        ([0, 100], [0, 100], [0, 100]),
        ([30, 70], [0, 70], [0, 70]),
        ([20, 70], [0, 80], [0, 80]),  # it lost a bond on version 1
    ],
)
def test_the_stake_is_for_all_deployments_and_only_the_newest_is_topped_up(held, real, play):
    assert stakes_due(100, held, play_money=False) == real
    assert stakes_due(100, held, play_money=True) == play
