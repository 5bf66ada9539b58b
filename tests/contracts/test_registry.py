import pytest

from tdml.chain import abi
from tdml.chain.connection import RevertError
from tdml.chain.contracts import Contracts
from tdml.chain.deployment import Parameters
from tdml.chain.v1 import DEPLOYMENT
from tdml.protocol.terms import MAX_LISTING_BYTES, Role
from tests.contracts.world import (
    ACCEPTED,
    ADDRESS,
    MIN_TIMEOUT,
    PANEL_BOND,
    POSTED,
    STAKE,
    VALIDATOR_BOND,
    make_terms,
    only,
    refused,
)


def test_registering_again_replaces_the_listing_and_adds_stake(world):
    order = list(world.ledger.nodes)
    world.t0.register(Role.SERVER, b"x" * MAX_LISTING_BYTES, 5)
    world.t0.stake(7)
    node = world.node("t0")
    assert (node.role, node.listing) == (Role.SERVER, b"x" * MAX_LISTING_BYTES)
    assert node.stake == STAKE + 12
    assert list(world.ledger.nodes) == order


def test_bad_registrations_are_refused(world):
    with refused("TooLong"):
        world.stranger.register(Role.TRAINER, bytes(MAX_LISTING_BYTES + 1))
    with refused("NotRegistered"):
        world.stranger.stake(1)


def test_free_stake_can_leave_and_a_bond_cannot(world):
    world.go_to(*ACCEPTED)
    free = STAKE - world.job.terms.validator_bond
    with refused("InsufficientStake"):
        world.validator.unstake(free + 1)
    with refused("RoleInUse"):
        world.validator.register(Role.TRAINER, b"")
    world.validator.unstake(free)
    before = world.chain.balance(ADDRESS["stranger"])
    world.validator.withdraw(ADDRESS["stranger"])
    assert world.chain.balance(ADDRESS["stranger"]) == before + free
    with refused("NothingToWithdraw"):
        world.validator.withdraw()


def test_a_failed_withdrawal_keeps_the_balance(world):
    world.t0.unstake(10)
    with refused("ZeroAddress"):
        world.t0.withdraw(abi.NOBODY)
    with refused("FailedCall"):
        world.t0.withdraw(world.reader.address)
    assert world.reader.funds(ADDRESS["t0"]) == (STAKE - 10, 0, 10)


def test_only_the_owner_admits_before_or_after_registration(world):
    with refused("NotOwner"):
        world.validator.admit(ADDRESS["t0"])
    assert world.node("validator").admitted
    assert not world.node("t0").admitted
    world.owner.admit(ADDRESS["t0"])
    assert world.node("t0").admitted


@only(1)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("lock", (ADDRESS["t0"], 1)),
        ("release", (ADDRESS["t0"], 0)),
        ("credit", (ADDRESS["t0"],)),
        ("burn", ()),
        ("settle", ([(ADDRESS["t0"], 0, 0, True)], ADDRESS["owner"])),
    ],
)
def test_not_even_the_owner_can_move_a_bond(world, name, arguments):
    call = DEPLOYMENT.artifacts.function(name, ("Registry",))
    with pytest.raises(RevertError) as caught:
        world.owner.sender.send(world.reader.registry, call.encode(arguments))
    assert DEPLOYMENT.explain(name, caught.value).name == "NotJobs"


@only(2)
def test_not_even_the_owner_can_lock_a_stake_or_seize_a_bond(world):
    world.go_to(*ACCEPTED)
    with refused("NotAuthorized"):
        world.owner._send("lock", ADDRESS["t0"], 1)
    with pytest.raises(RevertError):
        world.owner._send("distribute", [(ADDRESS["validator"], 0, 1, 0)])
    assert world.reader.funds(ADDRESS["validator"]) == (STAKE, VALIDATOR_BOND, 0)


@only(2)
def test_only_the_owner_revokes_and_a_revoked_validator_takes_no_job(world):
    world.go_to(*POSTED)
    with refused("NotOwner"):
        world.p0.revoke(ADDRESS["validator"])
    world.owner.revoke(ADDRESS["validator"])
    assert not world.node("validator").admitted
    with refused("NotAdmitted"):
        world.accept()


@only(2)
def test_stake_outlives_a_jobs_contract_and_job_numbers_continue(world):
    deployment, owner = world.reader.deployment, world.owner.sender
    world.go_to(*POSTED)
    chosen = Parameters(None, 0, world.reader.address, MIN_TIMEOUT, PANEL_BOND)
    deployed = {"Registry": world.reader.registry}
    for name in (name for name in deployment.deploy_order if name != "Registry"):
        code = deployment.artifacts.linked_bytecode(name, deployed)
        code += deployment.constructor_arguments(name, deployed, chosen)
        deployed[name] = owner.send(None, code).contract_address
    newer = Contracts(world.chain, deployed["Jobs"], world.validator.sender)
    job, _ = newer.post(make_terms(), make_terms().min_budget)
    with refused("NotAuthorized"):
        newer.accept(job)
    newer.register(Role.VALIDATOR, b"validator")
    newer.accept(job)
    assert (job, newer.funds(ADDRESS["validator"])) == (2, (STAKE, VALIDATOR_BOND, 0))
