"""The ledger equals the contracts' getters, and every unit of money is where it should be."""

from tdml.chain.abi import NO_DIGEST, NOBODY
from tdml.protocol.accounts import Accounts
from tdml.protocol.settlement import accounts_due
from tdml.protocol.summary.costs import pending_in

BURN_ADDRESS = "0x000000000000000000000000000000000000dEaD"
STANDINGS = ("outside", "applied", "seated", "barred", "released")


def check_books(contracts, ledger):
    for job in ledger.jobs.values():
        summary = _check_job(contracts, job)
        (_check_job_1 if contracts.version == 1 else _check_job_2)(contracts, job, summary)
    held = sum(node.stake for node in ledger.nodes.values()) + sum(ledger.balances.values())
    escrow = sum(job.budget for job in ledger.jobs.values() if not job.settled)
    appeals = [(job, appeal) for job in ledger.jobs.values() for appeal in job.open_appeals]
    if contracts.version == 1:
        assert contracts.holdings(contracts.address) == escrow + sum(a.bond for _, a in appeals)
        assert contracts.holdings(contracts.registry) == held
        assert contracts.holdings(BURN_ADDRESS) == ledger.burnt
        return
    escrow += sum(appeal.bond for job, appeal in appeals if appeal.appellant == job.client)
    assert ledger.balances.get(contracts.address, 0) == escrow
    assert contracts.holdings(contracts.registry) == held + ledger.burnt
    volunteers = {address for address, node in ledger.nodes.items() if node.pools}
    assert set(contracts.read("settings")["listed"]) == volunteers


def _check_job(contracts, job):
    summary = contracts.read("summary", job.id)
    for field in ("client", "status", "deadline", "rounds_done", "budget", "reserve", "model"):
        assert summary[field] == getattr(job, field), field
    assert summary["appeal_count"] == len(job.appeals)
    assert summary["open_appeals"] == len(job.open_appeals)
    in_round = job.current.pipelines if job.current else ()
    assert summary["open_pipelines"] == sum(1 << pipeline.index for pipeline in in_round)
    for pipeline in job.pipelines:
        assert contracts.read("lineUp", job.id, pipeline.index) == {
            "server": pipeline.server or NOBODY,
            "trainers": tuple(trainer or NOBODY for trainer in pipeline.trainers),
        }
    if job.settled:
        assert sum(job.payouts.values()) + job.refund == job.budget
    return summary


def _check_job_1(contracts, job, summary):
    assert summary["fees_forfeited"] == job.fees_forfeited
    assert summary["validator_convicted"] == (job.terms.validator in job.convicted)
    assert not job.settled or set(job.slashed) == job.convicted
    for member in summary["members"]:
        seat = contracts.read("seat", job.id, member)
        guilty = seat["accused"] or seat["convicted"] or seat["equivocated"]
        assert seat["earned"] == job.earned.get(member, 0)
        assert guilty == (member in job.convicted)
        assert pending_in(job, member) == (0 if guilty or job.settled else seat["earned"])


def _check_job_2(contracts, job, summary):
    assert (summary["validator"], summary["staffings"]) == (job.validator, job.staffings)
    assert not job.current or summary["attempt"] == job.next_attempt[1]
    for work in job.open_late:
        held = contracts.read("lateWork", job.id, work.pipelines[0].index)
        awaited = sum(not work.has_committed(seat.address) for seat in work.seats)
        assert (held["is_sealed"], held["seats_awaited"]) == (bool(work.sealed), awaited)
        assert (held["deadline"], held["model"]) == (work.judge_deadline, work.start_model)
        assert work.sealed or held["commit_deadline"] == work.commit_deadline
        for field in ("round", "attempt", "share_bps", "secret_hash"):
            assert held[field] == getattr(work, field), field
    if job.settled:
        assert accounts_due(job) == Accounts(job.payouts, job.compensation, job.slashed, job.refund)
    for address in (*job.bonded, *summary["members"]):
        party = contracts.read("party", job.id, address)
        assert party["earned"] == job.earned.get(address, 0)
        guilty = party["accused"] or party["convicted"] or party["defaulted"]
        assert guilty == (address in job.convicted)
        unpaid = job.settled or party["accused"] or party["defaulted"]
        assert pending_in(job, address) == (0 if unpaid else party["earned"])
        bond = job.terms.validator_bond if address in job.bonded else job.terms.bond
        if job.settled:
            assert not guilty or job.slashed[address] == bond
        elif address not in job.released:
            assert party["bond"] == bond - job.slashed.get(address, 0)
        if address not in job.bonded:
            assert STANDINGS[party["standing"]] == _standing(job, address)
            assert (party["ask"], party["left_at"]) == (job.asks[address], job.left.get(address, 0))
    for appeal in job.appeals:
        hearing = contracts.read("hearing", job.id, appeal.id)
        assert (hearing["open"], hearing["panel"]) == (appeal.ruling is None, appeal.panel)
        deadline = None if hearing["draw_block"] else hearing["ballot_deadline"]
        assert appeal.ballot_deadline == deadline
        for member, ballot in zip(appeal.panel, hearing["ballots"], strict=False):
            assert ballot["hash"] == appeal.ballots.get(member, NO_DIGEST)
            assert appeal.votes.get(member) == (ballot["ruling"] if ballot["opened"] else None)


def _standing(job, address):
    if address in job.barred:
        return "released" if address in job.released else "barred"
    return "seated" if job.seat(address) else "outside"
