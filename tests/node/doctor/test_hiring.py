"""For each job, the reason for which the node has no seat in it."""

import pytest
from msgspec.structs import replace

from tdml.protocol.metadata import Disks, ListedProfile
from tdml.protocol.terms import Role
from tdml_node.runtime.folder import NodeFolder
from tests.node.doctor.market import STAKE, Market, address
from tests.scheduling.postings import ETHER, priced
from tests.scheduling.test_admission import NOTICE

exhaustive = pytest.mark.exhaustive

LARGE = {"work": replace(NOTICE.work, disks=Disks(trainer=2**50, rows=2**50))}
REFUSALS = {
    "allow list": ({}, {"allow": (address("server"), address("other"))}, "allow list.*client"),
    "price": (priced(10**5), {}, "it asks.*Lower --price"),
    "least wage": (priced(min_wage=ETHER), {}, "below its --min-wage.*Lower"),
    "bond": ({"stake": ETHER // 2}, {}, "0.5 ether of free stake.*account stake"),
    "memory": ({"memory_bytes": 2**20}, {"notice": {"memory_bytes": 2**30}}, "Raise --memory"),
    "version": ({"execution_versions": (1,)}, {}, "execution version 2.*Upgrade"),
    "profile": ({"profiles": (ListedProfile("9", "cpu", "x"),)}, {}, "replay is impossible.*build"),
    "risk": ({}, {"max_attempts": 99}, "too risky.*99 attempts"),
    "--disk": ({"disk_bytes": 2**30}, {"notice": LARGE}, "Raise --disk"),
    "disk": ({"disk_bytes": 2**60}, {"notice": LARGE}, "its disk has.*Free some space"),
    "dataset": ({}, {"notice": {"dataset": "scans"}}, "no dataset called 'scans'"),
}


@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=[exhaustive] * (each != "price")) for each in REFUSALS]
)
def test_a_job_that_it_would_refuse_or_be_refused_for(doctor, market, case):
    listed, posted, reason = REFUSALS[case]
    market.register("own", **listed)
    job = market.open_job(**posted)
    found = doctor()
    found.expect("hiring.job", "warning", f"open.*{reason}", job)
    found.expect("funds.stake", "warning" if case == "bond" else "ok")
    found.expect("profile.replay", "warning" if case == "profile" else "ok")


@exhaustive
def test_reasons_that_only_its_options_show(doctor, market):
    market.register("own", datasets=("scans",))
    job = market.open_job({"dataset": "scans"})
    found = doctor("--dataset-clients", address("other"))
    found.expect("hiring.job", "warning", "not among its --dataset-clients", job)
    found.expect("options", "warning", "Without --dataset, --dataset-clients has no effect")
    doctor("--max-fee", "1000 wei").expect("hiring.job", "warning", "Raise --max-fee", job)


@exhaustive
def test_a_job_from_its_opening_to_its_end(doctor, market):
    market.register("own")
    doctor().expect("hiring.jobs", "note", "No job is looking for a trainer")
    job = market.open_job()
    doctor().expect("hiring.job", "note", "would be hired, and its daemon is not running", job)
    market.hire(job, "own")
    market.register("second", Role.SERVER, **market.listen("second"))
    other = market.open_job(server="second")
    found = doctor()
    found.expect("hiring.job", "note", "has a seat", job)
    found.expect("hiring.job", "warning", "Raise --max-jobs", other)
    found.expect("hiring.running", "failed", f"bond in the running job {job}")
    market["validator"].dismiss(job, [address("own")], "Too slow\x1b[2J.")
    market["client"].cancel(job)
    found = doctor()
    found.expect("hiring.job", "note", "ended.*dismissed.*Too slow", job)
    assert "\x1b" not in "".join(each["text"] for each in found.all)
    assert job not in {each["job"] for each in doctor("--recent", 0).all}


@exhaustive
def test_being_outbid_before_and_after_the_hire(doctor, market):
    market.register("own", **priced(2))
    market.register("rival")
    job = market.open_job()
    outbid = f"outbid.*{address('rival')}.*Lower --price"
    doctor().expect("hiring.job", "warning", f"number 2 for 1 seat.*{outbid}", job)
    market["rival"].apply(job, 10**16)
    market["server"].staff(job, 0, [address("rival")], [10_000], b"")
    doctor().expect("hiring.job", "note", f"others were hired.*{outbid}", job)


@exhaustive
def test_a_node_that_never_started_is_judged_by_its_options(doctor, market):
    job = market.open_job()
    found = doctor()
    assert {"key", "hiring.running", "hiring.registered"} <= found.named("warning")
    found.expect("hiring.job", "note", "would be hired", job)
    doctor("--min-wage", "5 ether").expect("hiring.job", "warning", "--min-wage", job)
    assert (found.exit_code, doctor("--strict").exit_code) == (0, 1)
    assert not (market.folder / "own").exists()


@exhaustive
def test_no_stake_another_role_and_options_that_are_not_in_force(doctor, market):
    market.register("own")
    found = doctor("--price", "1 gwei", "--max-jobs", 1)
    found.expect("hiring.listing", "warning", r"out of date in: --price\.")
    doctor("server").expect("hiring.registered", "failed", "doctor trainer")
    market["own"].unstake(STAKE)
    doctor().expect("funds.stake", "failed", "no stake")


@exhaustive
def test_a_validator_that_is_not_admitted_not_named_or_declines(doctor, market):
    market.register("own", Role.VALIDATOR, **priced(3), **market.listen("own"))
    (folder := NodeFolder(market.folder / "own")).claim("validator")
    found = doctor()
    assert found.role == "validator"
    found.expect("hiring.admitted", "failed", f"account admit {address('own')}")
    market["owner"].admit(address("own"))
    elsewhere, risky = market.post(), market.post(validator=address("own"), max_attempts=99)
    found = doctor()
    found.expect("hiring.job", "note", "its client named.*Lower --price", elsewhere)
    found.expect("hiring.job", "warning", "too risky", risky)
    market["own"].decline(risky, "No thanks.")
    market["owner"].revoke(address("own"))
    found = doctor()
    found.expect("hiring.job", "note", "declined: No thanks", risky)
    found.expect("hiring.admitted", "failed", "revoked")
    del folder


@exhaustive
def test_on_version_1_of_the_contracts(doctor, market):
    with Market(market.url, version=1) as old:
        old.folder = market.folder
        old.register("own", stake=ETHER // 2)
        job = old.open_job()
        found = doctor(TDML_CONTRACT=old.contract)
    found.expect("rpc.contract", "ok", "version 1")
    found.expect("hiring.job", "warning", "0.5 ether of free stake", job)
    assert not found.named("failed")
