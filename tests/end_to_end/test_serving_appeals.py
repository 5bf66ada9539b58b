"""Services on one network, each with a party that lies. The daemons appeal by themselves."""

from contextlib import suppress

import pytest
import torch

from tdml.core import TdmlError
from tdml.protocol.reasons import Reason
from tdml.protocol.settlement import accounts_due
from tdml.protocol.terms import Ruling
from tdml.receipts.verification import Folder, check_folder
from tests.end_to_end.jobs import blobs, small_model
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.trials import PATIENCE_SECONDS, honest, node_called, on_chain, skip_ahead
from tests.rpc.calls import wait_until

pytestmark = pytest.mark.exhaustive

APPEAL_SECONDS = 3600
LIARS = ["wrong-answer", "false-failure", "wrong-last-stage", "wrong-last-stage"]


@pytest.fixture(scope="module")
def court():
    sizes = {"servers": 2, "trainers": len(LIARS) + 1, "validators": 3}
    with QuickNetwork(**sizes, adversaries=[*LIARS, "false-conviction"]) as network:
        yield network


def serve(network, trainers, validator=None):
    fair, member = honest(network, "validator")
    return network.client().serve(
        small_model(),
        example=blobs(4)[0],
        stages=len(trainers),
        batch_size=4,
        audit_rate=1,
        duration=600,
        timeout=5,
        allow=[*trainers, *honest(network, "server")],
        validator=validator or fair,
        panel=[member],
        appeal_window=APPEAL_SECONDS,
    )


def convict(service):
    """Asks once, and returns the job once the convict's appeal is heard, and its seat."""
    with suppress(TdmlError):  # as after a false failure
        service.predict(blobs(4)[0][:1], id="the-request")
    wait_until(lambda: service.convictions, PATIENCE_SECONDS)
    (conviction,) = service.convictions
    assert conviction.requests == conviction.wrong_requests == ("the-request",)
    job = on_chain(service._run, lambda job: job.appeals and not job.open_appeals)
    (appeal,) = job.appeals
    window = job.attempt(appeal.round, appeal.attempt)
    assert appeal.appellant == conviction.seat
    assert window.outcome.reasons[conviction.seat] == Reason.WRONG_ANSWER
    return job, window.seat(conviction.seat)


def settled(network, service):
    service.close()
    on_chain(service._run, lambda job: not job.running)
    skip_ahead(network, APPEAL_SECONDS + 1)
    service.wait(PATIENCE_SECONDS)
    job = on_chain(service._run)
    assert (accounts_due(job).payouts, accounts_due(job).slashed) == (job.payouts, job.slashed)
    return job


@pytest.mark.parametrize(
    ("lie", "stage"), [("wrong-answer", 0), ("false-failure", 0), ("wrong-last-stage", 1)]
)
def test_the_stage_that_lies_is_slashed_and_loses_its_appeal(court, lie, stage):
    liars = [node.address for node in court.nodes if node.adversary == lie]
    trainers = [*liars, *honest(court, "trainer")][:2]
    with serve(court, trainers) as service:
        job, seat = convict(service)
        assert (seat.address in liars, seat.stage) == (True, stage)
        assert job.appeals[0].ruling is Ruling.UPHELD
        job = settled(court, service)
    (mate,) = set(trainers) - {seat.address}
    assert job.slashed == {seat.address: job.terms.bond}
    assert job.payouts[mate] and job.payouts[job.validator] and not job.payouts.get(seat.address)


def test_no_appeal_of_the_owners_costs_an_honest_party_anything(court):
    (trainer,) = honest(court, "trainer")
    with serve(court, [trainer]) as service:
        assert torch.isfinite(service.predict(blobs(4)[0])).all()
        service.close()
        run, contracts = service._run, service._run._session.contracts
        on_chain(run, lambda job: not job.running)
        for refused in (lambda: run.appeal(1, trainer), run.wait, lambda: run.fetch(court.home)):
            with pytest.raises(TdmlError, match="is a service"):
                refused()
        assert run.appeal(1) == "upheld"
        contracts.appeal(run.id, 1, 1, trainer)
        contracts.demand_model(run.id)
        job = on_chain(run, lambda job: len(job.appeals) == 3 and not job.open_appeals)
        assert [each.ruling for each in job.appeals[1:]] == [Ruling.DISMISSED] * 2
        job = settled(court, service)
    assert not job.slashed and job.payouts == job.earned and job.payouts[trainer]
    found = check_folder(Folder(None, b"", None, None), job, job, None, replay=False)
    assert not found.ok and "is a service" in found.problems[0]


def test_a_false_conviction_is_overturned_and_costs_the_validator_its_bond(court):
    (trainer,), validator = honest(court, "trainer"), node_called(court, "false-conviction")
    with serve(court, [trainer], validator) as service:
        job, seat = convict(service)
        assert (seat.address, job.appeals[0].ruling) == (trainer, Ruling.OVERTURNED)
        job = settled(court, service)
    assert set(job.slashed) == {validator}
    assert job.payouts.get(trainer, 0) + job.compensation.get(trainer, 0) > 0
