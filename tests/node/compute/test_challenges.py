from contextlib import suppress
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.byzantine.arena import STAMP, wallet_of
from tdml.chain.connection import Connection
from tdml.chain.errors import FeeCeilingError
from tdml.chain.sender import Sender
from tdml.protocol.state import Challenge, PipelineState
from tdml_node.compute.challenges import answer_challenge
from tdml_node.compute.seat_session import SeatSession
from tdml_node.trainer.daemon import Trainer
from tests.chain.counter import Counter, rich_wallet
from tests.chain.fixtures import dev, dev_url  # noqa: F401
from tests.node.validator.test_deadlines import JUDGING

TRAINER = wallet_of("trainer").address


@pytest.mark.parametrize("state", ["a junk plan", "no session", "held back", "unreadable"])
def test_a_challenge_is_answered_in_every_state(state):
    junk = (PipelineState(0, "server", trainers=(TRAINER,), plan=b"junk"),)
    challenges = {TRAINER: Challenge((), 60, STAMP)}
    attempt = replace(JUDGING.current, pipelines=junk, challenges=challenges)
    job, sent = replace(JUDGING, pipelines=junk, current=attempt), []

    def others(*_, **__):
        if state == "unreadable":
            raise ValueError
        return ()

    node, session = Trainer.__new__(Trainer), SeatSession.__new__(SeatSession)
    node.address, node._unreadable = TRAINER, set()
    node.contracts = SimpleNamespace(answer="answer", token=None)
    node.job = lambda _: job
    node.send = lambda call, *_: sent.append(call)
    node.watch = SimpleNamespace(now=lambda: 0, wait=lambda predicate, until: predicate())
    node._applications = node._appeals = SimpleNamespace(duties=others)
    node._resignations = SimpleNamespace(duties=others, holds_back=lambda _: state == "held back")
    session.node, session.job = node, job.id
    session._finished = SimpleNamespace(delivery=lambda _: None)
    node._seats = {job.id: session} if state == "a junk plan" else {}
    dict(node._duties(job))["answer a challenge"]()
    assert sent == ["answer"]


@pytest.mark.parametrize(
    ("bond", "token", "gas_rate", "answered"),
    [
        pytest.param(10**17, None, None, True, id="a bond worth more than the gas"),
        pytest.param(10**13, None, None, False, id="a bond worth less"),
        pytest.param(300 * 10**6, "token", 3000 * 10**6, True, id="tokens worth more"),
        pytest.param(10**17, "token", 10**22, False, id="tokens worth less"),
        pytest.param(10**17, "token", 0, False, id="tokens of unknown worth"),
    ],
)
def test_an_answer_passes_the_ceiling_on_fees_if_that_saves_money(
    dev,  # noqa: F811
    bond,
    token,
    gas_rate,
    answered,
):
    counter, frugal = Counter(dev), Connection(dev.url, max_fee_wei=dev.gas_price() // 2)
    sender = Sender(frugal, rich_wallet(dev), timeout_seconds=0)
    attempt = replace(JUDGING.current, challenges={TRAINER: Challenge((), 60, STAMP)})
    node = SimpleNamespace(
        address=TRAINER,
        job=lambda _: replace(JUDGING, terms=replace(JUDGING.terms, bond=bond)),
        settings=SimpleNamespace(gas_rate=gas_rate),
        contracts=SimpleNamespace(answer=None, token=token),
        watch=SimpleNamespace(now=lambda: 0),
        send=lambda *_: sender.send(counter.address, b""),
    )
    with suppress(FeeCeilingError):
        answer_challenge(node, JUDGING.id, attempt, lambda _: None)
    assert counter.count() == answered
