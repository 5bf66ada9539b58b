"""Moving an operator's free stake to a later deployment, in steps that can be interrupted."""

from pathlib import Path

from tdml.chain.contracts import Contracts
from tdml.chain.upgrades import read_ledger
from tdml.core import Record
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.protocol.metadata import versions_of
from tdml.storage.records import RecordFile
from tdml.wallet import Address


class _Move(Record, frozen=True):
    """Written before any money moves. The stakes, then and now, tell how far it has got."""

    target: Address
    amount: int
    old_stake: int
    new_stake: int


def stake_journal(path: Path) -> RecordFile[_Move]:
    return RecordFile(
        path,
        _Move,
        "It noted how far a move of stake had got. No money is lost: delete it, and see with "
        "`tdml-node account` where the money is. `account withdraw` and `account stake` finish "
        "the move.",
    )


def move_stake(old: Contracts, new: Contracts, node: Address, keep: int, journal: Path) -> int:
    """Leave `keep` in `old`, or what is locked there if that is more. Returns the amount moved.

    The money passes through the wallet, and the node's earnings in `old` stay there.
    """
    file = stake_journal(journal)
    moved = _finish(old, new, node, file)
    funds = old.funds(node)
    if (amount := funds.stake - max(keep, funds.locked)) > 0:
        move = _Move(new.address, amount, funds.stake, new.funds(node).stake)
        file.write(move)
        old.unstake(amount)
        moved += _finish(old, new, node, file)
    return moved


def _finish(old: Contracts, new: Contracts, node: Address, journal: RecordFile[_Move]) -> int:
    if (move := journal.read()) is None:
        return 0
    funds = old.funds(node)
    unstaked = move.target == new.address and move.old_stake - funds.stake >= move.amount
    if unstaked:
        if funds.balance:
            old.withdraw()
        # A daemon that started meanwhile may have topped the stake up already.
        if (due := move.amount - max(0, new.funds(node).stake - move.new_stake)) > 0:
            _stake(old, new, node, due)
    journal.delete()
    return move.amount if unstaked else 0


def _stake(old: Contracts, new: Contracts, node: Address, amount: int) -> None:
    state = read_ledger(old).nodes[node]
    if new.read("account", node)["registered"]:
        new.stake(amount)
    else:
        # An older daemon does not serve these contracts, and nobody hires a node with no listing.
        serves = EXECUTION_VERSIONS[-1] in versions_of(state)
        new.register(state.role, state.listing if serves else b"", amount)
