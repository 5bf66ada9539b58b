from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.byzantine.arena import STAMP, wallet_of
from tdml.protocol.state import Challenge, PipelineState
from tdml_node.compute.seat_session import SeatSession
from tdml_node.trainer.daemon import Trainer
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
    node.contracts = SimpleNamespace(answer="answer")
    node.send = lambda call, *_: sent.append(call)
    node.watch = SimpleNamespace(now=lambda: 0, wait=lambda predicate, until: predicate())
    node._applications = node._appeals = SimpleNamespace(duties=others)
    node._resignations = SimpleNamespace(duties=others, holds_back=lambda _: state == "held back")
    session.node, session.job = node, job.id
    session._finished = SimpleNamespace(delivery=lambda _: None)
    node._seats = {job.id: session} if state == "a junk plan" else {}
    dict(node._duties(job))["answer a challenge"]()
    assert sent == ["answer"]
