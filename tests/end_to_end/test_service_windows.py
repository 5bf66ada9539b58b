import os
import signal
from collections import Counter

import pytest
import torch

from tdml.chain.connection import Connection
from tdml.core import TdmlError
from tdml.protocol.state import EndReason
from tdml.serving.metering import rows_paid
from tdml_client.serving.replica_set import ReplicaSet
from tdml_node.validator.serving.coordinator import OWNER_GONE
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.trials import on_chain, skip_ahead

pytestmark = pytest.mark.exhaustive

WINDOW, ROWS_PER_SECOND = 5, 200


@pytest.fixture
def served():
    model, rows = torch.nn.Linear(4, 2), torch.randn(8, 4)
    with QuickNetwork(servers=1, trainers=1) as network:
        settings = {"window": WINDOW, "duration": 600, "rows_per_second": ROWS_PER_SECOND}
        with network.client().serve(model, example=rows, replicas=1, **settings) as service:

            def ask(times):
                for _ in range(times):
                    torch.testing.assert_close(service.predict(rows), model(rows))
                return times * len(rows)

            yield network, service, ask


def after_windows(service, count):
    done = on_chain(service._run).rounds_done
    return on_chain(service._run, lambda job: job.rounds_done >= done + count and job.current)


def test_a_window_takes_one_transaction_and_a_restart_loses_no_pay(served):
    network, service, ask = served
    answered = ask(20)
    after_windows(service, 1)
    network.of_role("validator")[0].restart()
    answered += ask(20)
    job, chain = after_windows(service, 3), Connection(network.rpc_url)

    blocks = range(job.history[0].opened.block + 1, job.current.opened.block + 1)
    mined = [chain.request("eth_getBlockByNumber", [hex(n), True]) for n in blocks]
    called = Counter(each["to"].lower() for block in mined for each in block["transactions"])
    registry = service._run._session.contracts.registry  # where a restart lists its new port
    assert called == {network.contract.lower(): len(job.history), registry.lower(): 1}
    assert rows_paid(job, 0, WINDOW * ROWS_PER_SECOND) == answered
    trainer = job.pipelines[0].trainers[0]
    assert 0 < job.history[-1].wages[trainer] < max(each.wages[trainer] for each in job.history)
    assert not job.dismissals and not job.resigned


def test_a_service_whose_owner_vanishes_winds_up(served, monkeypatch):
    _, service, ask = served
    answered = ask(5)

    def unreachable(_):
        raise TdmlError("The owner is gone.")

    monkeypatch.setattr(ReplicaSet, "_poll", unreachable)
    job = on_chain(service._run, lambda job: job.settled)
    assert (job.end_note, job.slashed) == (OWNER_GONE, {})
    assert rows_paid(job, 0, WINDOW * ROWS_PER_SECOND) >= answered - 8
    assert job.refund > 0.9 * job.budget


def test_the_seats_of_a_validator_that_vanishes_wind_up_and_its_bond_pays_them(served):
    network, service, ask = served
    ask(1)
    before = after_windows(service, 1)
    os.kill(network.of_role("validator")[0].pid, signal.SIGKILL)
    skip_ahead(network, before.terms.judge_timeout + 60)
    job = on_chain(service._run, lambda job: job.settled)
    assert job.end_reason is EndReason.EXPIRED and job.validator not in job.payouts
    assert set(job.compensation) == {seat.address for seat in before.seats}
    assert set(job.slashed) == {job.validator}
