"""The books that the command line prints for a job with a standby and a lost appeal."""

from types import SimpleNamespace

import click
import pytest

from tdml.core.units import ETHER
from tdml.protocol.appeal_text import describe_appeal
from tdml.protocol.state import AppealState, Stamp
from tdml.protocol.terms import Ruling
from tdml_client.cli.progress import _show_books
from tdml_client.cli.screen import Screen

CLIENT, VALIDATOR, STANDBY, MEMBER, SEAT = (f"0x{digit * 40}" for digit in "12345")


def job_with(ruling, appellant=CLIENT, round=2, subject=None):
    appeal = AppealState(1, appellant, round, 1, subject, 10**15, 0, Stamp(0, 0, ""), ruling=ruling)
    terms = SimpleNamespace(validator=VALIDATOR, standby=STANDBY)
    known = {"client": CLIENT, "currency": ETHER, "contracts_version": 2}
    return SimpleNamespace(terms=terms, appeals=(appeal,), past_work=(), open_work=(), **known)


def test_bond_money_has_its_own_column_and_each_node_its_role(capsys):
    payouts = {VALIDATOR: 3 * 10**15, STANDBY: 5 * 10**13}
    money = {"cost": sum(payouts.values()), "refund": 0, "budget": sum(payouts.values())}
    result = SimpleNamespace(
        payouts=payouts, compensation={MEMBER: 10**15}, slashed={}, status="", rounds=(), **money
    )
    with click.Context(click.Command("status")):
        _show_books(Screen(False), result, [], job_with(Ruling.UPHELD))
    shown = " ".join(capsys.readouterr().out.split())
    for words in (
        "paid from bonds",
        "panel 0.0000000 ether 0.001000 ether",
        "standby 0.0000500 ether 0.000000 ether",
        "validator 0.0030000 ether 0.000000 ether",
        "The client appealed the aggregate of round 2, and lost: the panel found the validator",
        "The appeal bond of 0.001 ether paid the panel",
    ):
        assert words in shown


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (job_with(None), "still open"),
        (job_with(Ruling.OVERTURNED, subject=SEAT), f"verdict on {SEAT} in round 2, and won"),
        (job_with(Ruling.DISMISSED, SEAT, subject=SEAT), "its verdict in round 2, and won"),
        (job_with(Ruling.UPHELD, round=0), "model, and the panel was given it (upheld)"),
    ],
)
def test_an_appeal_says_who_won(job, words):
    assert words in describe_appeal(job, job.appeals[0])
