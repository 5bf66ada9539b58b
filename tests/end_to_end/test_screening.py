"""A trainer whose instruction set the validator cannot reproduce."""

import pytest
import torch

from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Verdict
from tdml.receipts.receipt import Receipt
from tdml_client import JobWarning
from tdml_client.verification import verify
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.outsiders import OLDER_CPU, outsider
from tests.end_to_end.trials import first_attempt, honest, on_chain, reason_for, said, submit_with

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="no older instruction set here"
    ),
]


@pytest.fixture(scope="module")
def network():
    with QuickNetwork(servers=2, trainers=1) as running:
        yield running


@pytest.fixture(scope="module")
def foreigner(network):
    with outsider(network, "foreigner", environment=OLDER_CPU) as address:
        yield address()


@pytest.fixture
def submit(network):
    client, native = network.client(), honest(network, "trainer")
    return lambda trainer, **settings: submit_with(client, network, [trainer, *native], **settings)


def test_exact_replay_refuses_it_and_tells_both_sides_why(network, foreigner, submit, caplog):
    with pytest.warns(JobWarning) as warned:
        run = submit(foreigner)
    assert said((str(each.message) for each in warned), "can hire 1", foreigner, "portable")
    result, log = run.wait(), network.home / "foreigner" / "log"
    assert result.status == "completed"
    assert foreigner not in result.payouts and not result.slashed
    why = "Exact replay is impossible", "DEFAULT", 'replay="screen"'
    assert said(caplog.messages, foreigner, *why)
    assert on_chain(run, lambda _: said(log.read_text().splitlines(), *why))


def test_screening_pays_it_and_the_receipt_says_so(network, foreigner, submit, tmp_path):
    run = submit(foreigner, replay="screen", audit_rate=1, rounds=2)
    result = run.wait()
    assert [each.verdicts[foreigner] for each in result.rounds] == ["accepted", "accepted"]
    assert foreigner in result.payouts and not result.slashed
    run.fetch(tmp_path, evidence=True)
    receipt = Receipt.read((tmp_path / "receipt.json").read_bytes())
    assert "8 to the bit, and 8 only screened" in receipt.summary
    found = verify(tmp_path, network.rpc_url, network.contract, replay=True)
    assert found.problems == ()
    assert (found.segments, found.replayed, found.screened, found.rerun) == (16, 16, 8, 8)
    assert said(found.notes, "Round 2", "cannot replay", foreigner)


def test_screening_keeps_a_cheat_out_and_never_slashes(network, submit):
    with outsider(network, "foreign-cheat", "sign-flip", OLDER_CPU) as address:
        cheat = address()
        run = submit(cheat, replay="screen")
        result, attempt = run.wait(), first_attempt(run)
    assert reason_for(attempt, cheat) is Reason.NO_EXACT_REPLAY
    assert list(attempt.outcome.verdicts.values()).count(Verdict.ACCEPTED) == 2
    assert cheat not in result.payouts and not result.slashed
