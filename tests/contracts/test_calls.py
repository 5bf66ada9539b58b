import re
from pathlib import Path

import pytest
from eth_utils import keccak
from msgspec.structs import replace

from tdml.chain import abi
from tdml.chain.connection import ChainError, RevertError
from tdml.chain.contracts import DEPLOYMENTS, Contracts
from tdml.protocol import terms
from tdml.protocol.state import EndReason, JobStatus
from tests.contracts.world import ADDRESS, JOB, OPENED, REPORT, refused

ROOT = Path(__file__).parents[2]
TYPES = (ROOT / "contracts/src/Types.sol").read_text()
ERRORS = re.findall(r"^error (\w+)", (ROOT / "contracts/src/Errors.sol").read_text(), re.M)


@pytest.mark.parametrize(("version", "declared"), [(1, []), (2, ERRORS)], ids=["1", "2"])
def test_every_error_has_a_message_that_uses_its_arguments(version, declared):
    deployment = DEPLOYMENTS[version]
    for name in {*declared, *deployment.messages}:
        arguments = abi.Fields(deployment.artifacts.entries("error")[name]["inputs"], {}).names
        assert set(re.findall(r"{(\w+)", deployment.messages[name])) == set(arguments), name


def test_every_error_is_expected_by_some_test():
    tests = [*Path(__file__).parent.glob("test_*.py"), *ROOT.glob("contracts/test/*.t.sol")]
    text = "".join(path.read_text() for path in tests)
    assert [name for name in ERRORS if not re.search(rf'"{name}"|\b{name}\.selector', text)] == []


@pytest.mark.parametrize(
    ("name", "members"),
    [
        ("Role", terms.Role),
        ("Verdict", terms.Verdict),
        ("Ruling", terms.Ruling),
        ("Status", JobStatus),
        ("EndReason", [*EndReason, "none"]),
    ],
)
def test_python_lists_each_enum_in_solidity_order(name, members):
    declared = re.findall(r"\w+", re.search(rf"enum {name} {{(.*?)}}", TYPES, re.S)[1])
    assert [word.lower() for word in declared] == [word.replace("-", "") for word in members]


def test_python_knows_the_contracts_limits():
    limits = {name: int(n) for name, n in re.findall(r"constant (MAX_\w+) = (\d+)", TYPES)}
    for name in ("MAX_TIMEOUT", "MAX_DRAWN_TIMEOUT", "MAX_HOLD"):
        assert limits.pop(name) * 24 * 3600 == getattr(terms, f"{name}_SECONDS")
    assert limits.pop("MAX_BITMAP_BYTES") * 8 == terms.MAX_CHALLENGED_SEGMENTS
    assert limits == {name: getattr(terms, name) for name in limits}


def test_a_refusal_gives_the_cause_and_the_numbers(world):
    with refused("BudgetTooSmall") as caught:
        world.post(reserve=-28)
    assert str(caught.value) == (
        "The contract refused `post` (BudgetTooSmall): the budget is 41000 wei, and the fees and "
        f"wages come to 41028{'' if world.version == 1 else ' wei'}."
    )


@pytest.mark.parametrize("data", [b"", b"junk", keccak(text="Barred(address)")])
def test_an_unknown_or_broken_revert_is_still_a_clear_error(world, data):
    error = world.reader.deployment.explain("post", RevertError("Reverted.", data[:5]))
    assert (error.name, error.data) == ("", data[:5])


def test_an_address_without_the_jobs_contract_is_named(world):
    for address in (ADDRESS["client"], world.reader.registry):
        with pytest.raises(ChainError, match=f"no TDML jobs contract at {address}"):
            Contracts(world.chain, address)


def test_no_event_is_older_than_the_first_block(world):
    assert 0 < world.reader.first_block <= world.chain.logs[0].block
    assert {log.address for log in world.go_to(*OPENED).chain.logs} == set(world.reader.addresses)


def test_values_that_the_contracts_cannot_take_never_reach_the_chain(world):
    signed = world.go_to(*OPENED).signed("t0")
    for message, call in {
        "needs an account": lambda: world.reader.cancel(JOB),
        "Cannot send these values to `post`": lambda: world.post(pipelines=256),
        "expected 32 bytes, not 31": lambda: world.t0.answer(JOB, REPORT[2:]),
        "64 is out of range": lambda: world.validator.open_round(JOB, REPORT, [64]),
        "exactly one attempt": lambda: world.s0.commit(JOB, []),
        "has 65 bytes": lambda: world.s0.commit(JOB, [replace(signed, signature=b"")]),
    }.items():
        with pytest.raises(ChainError, match=message):
            call()
