"""Cheating trainers and servers against an honest validator, over real processes."""

import contextlib

import pytest

from tdml.aggregation.rules import RULES
from tdml.compression import CODECS
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Verdict
from tdml_client.verification import verify
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.outsiders import outsider
from tests.end_to_end.trials import (
    first_attempt,
    honest,
    node_called,
    on_chain,
    reason_for,
    skip_ahead,
    submit_with,
)

pytestmark = pytest.mark.slow

ROUND_SECONDS = 25
WHOLLY_FORGED = [
    *("zero", "mean-shift", "gaussian", "sign-flip", "scale", "nan"),
    *("label-flip", "backdoor", "alie", "ipm", "copy"),
]
PARTLY_FORGED = ["lazy", "one-segment", "one-segment-alie"]
FORGERS_IN_CI = {"nan", "backdoor", "alie", "copy", "one-segment"}


@pytest.fixture(scope="module")
def arena():
    trainers = ["bad-activations", "two-faced", "stonewall", "equivocate", "false-profile", "alie"]
    servers = ["swap-update", "withhold-commitments"]
    with QuickNetwork(servers=6, trainers=9, adversaries=trainers + servers) as network:
        yield network


@pytest.fixture(scope="module")
def submit(arena):
    client = arena.client()

    def submit_job(hostile, others, servers=None, **settings):
        """`hostile` are names, or else addresses. In a pipeline they take the first stages."""
        cast = [each if each.startswith("0x") else node_called(arena, each) for each in hostile]
        trainers = cast + honest(arena, "trainer")[:others]
        return submit_with(client, arena, trainers, servers, **settings)

    return submit_job


@pytest.fixture(scope="module")
def timed(arena, submit):
    """The trials that wait out a deadline, all run at once, with the first attempt of each."""
    with contextlib.ExitStack() as stack:
        # One after the other, since stages are dealt in order of registration.
        reticent, saboteur = (
            stack.enter_context(outsider(arena, name, name))() for name in ("reticent", "saboteur")
        )
        quick, chained = {"round_timeout": ROUND_SECONDS}, {"stages": 2, "audit_rate": 1}
        servers = [node_called(arena, name) for name in ("swap-update", "withhold-commitments")]
        runs = {
            "stonewall": submit(["stonewall"], 1, audit_rate=0.5, **quick),
            "servers": submit([], 2, servers, **quick),
            "exposed": submit(["bad-activations", "stonewall"], 0, **chained, **quick),
            "missed": submit(["stonewall", saboteur], 0, **chained, **quick),
            "answered": submit([reticent, saboteur], 0, **chained, **quick),
        }
        for name in ("stonewall", "servers", "exposed", "answered"):
            first_attempt(runs[name])
        on_chain(runs["missed"], lambda job: job.history or job.current.challenges)
        skip_ahead(arena, ROUND_SECONDS)
        yield {name: (first_attempt(run), run) for name, run in runs.items()}


def settle(run):
    """With no panel, the job settles as it ends."""
    first_attempt(run)
    run.cancel()
    result = run.wait()
    assert_books_balance(result)
    return result


def assert_only_these_lose(run, cheats):
    """The cheats are slashed and unpaid, and every other seat of the first attempt is paid."""
    attempt, result = first_attempt(run), settle(run)
    assert result.slashed == dict.fromkeys(cheats, on_chain(run).terms.bond)
    assert {seat.address for seat in attempt.seats} - set(result.payouts) == set(cheats)


def assert_verifies(network, run, folder):
    run.fetch(folder, evidence=True)
    found = verify(folder, network.rpc_url, network.contract, replay=True)
    assert found.problems == ()
    assert (found.aggregates, found.rerun) == (found.rounds, found.segments)


def test_silence_is_no_escape_from_a_replay(arena, timed):
    (attempt, run), cheat = timed["stonewall"], node_called(arena, "stonewall")
    assert reason_for(attempt, cheat) is Reason.REPLAY_MISMATCH
    assert not attempt.challenges
    assert_only_these_lose(run, [cheat])


def test_inputs_that_a_stage_withholds_are_had_from_their_sender(arena, timed):
    attempt, _ = timed["exposed"]
    assert reason_for(attempt, node_called(arena, "stonewall")) is Reason.REPLAY_MISMATCH
    assert not attempt.challenges


def test_a_missed_challenge_is_fraud(arena, timed, tmp_path):
    attempt, run = timed["missed"]
    quiet, sender = attempt.pipelines[0].trainers
    assert list(attempt.challenges) == [quiet] and attempt.challenges[quiet].answer is None
    assert reason_for(attempt, quiet) is Reason.MISSED_CHALLENGE
    assert_only_these_lose(run, [sender, quiet])
    assert_verifies(arena, run, tmp_path)


def test_an_honest_stage_that_answers_its_challenge_is_paid(arena, timed, tmp_path):
    attempt, run = timed["answered"]
    ((challenged, challenge),) = attempt.challenges.items()
    assert challenge.answer and reason_for(attempt, challenged) is Reason.PIPELINE_SPOILT
    assert_only_these_lose(run, attempt.pipelines[0].trainers[1:])
    assert_verifies(arena, run, tmp_path)


@pytest.mark.parametrize("name", ["swap-update", "withhold-commitments"])
def test_a_trainer_goes_around_a_hostile_server_and_is_paid(arena, timed, name):
    (attempt, run), server = timed["servers"], node_called(arena, name)
    (trainer,) = attempt.pipeline(attempt.seat(server).pipeline).trainers
    assert attempt.outcome.verdicts[trainer] is Verdict.ACCEPTED
    assert attempt.outcome.verdicts[server] is Verdict.ABSENT
    result = settle(run)
    assert result.payouts[trainer] == on_chain(run).wage(attempt, attempt.seat(trainer))
    assert server not in result.payouts and not result.slashed


@pytest.mark.parametrize(
    ("name", "stages", "reason"),
    [
        ("equivocate", 1, Reason.EQUIVOCATION),
        ("false-profile", 1, Reason.REPLAY_MISMATCH),
        ("two-faced", 2, Reason.FALSE_MESSAGE),
    ],
)
@pytest.mark.main_case
def test_the_blame_lands_on_the_liar_alone(arena, submit, tmp_path, name, stages, reason):
    run, cheat = submit([name], 1, stages=stages), node_called(arena, name)
    assert reason_for(first_attempt(run), cheat) is reason
    assert_only_these_lose(run, [cheat])
    assert_verifies(arena, run, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"compression": "int8", "aggregator": "multi-krum"},
        {"compression": "sparse:0.01"},
        *(pytest.param({"compression": name}, marks=pytest.mark.exhaustive) for name in CODECS),
        *(pytest.param({"aggregator": rule}, marks=pytest.mark.exhaustive) for rule in RULES),
    ],
    ids=lambda settings: "-".join(settings.values()),
)
def test_a_cheat_is_convicted_under_every_codec_and_rule(arena, submit, tmp_path, settings):
    run = submit(["alie"], 3, top_k=2, **settings)
    assert first_attempt(run).outcome.advanced
    assert_only_these_lose(run, [node_called(arena, "alie")])
    assert_verifies(arena, run, tmp_path)


def test_a_profile_changed_after_the_probe_earns_nothing(arena, submit):
    with outsider(arena, "turncoat", "turncoat") as turncoat:
        run = submit([turncoat()], 1, round_timeout=ROUND_SECONDS)
        attempt = first_attempt(run)
    assert turncoat() in attempt.commitments and attempt.outcome.advanced
    assert turncoat() not in settle(run).payouts


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in FORGERS_IN_CI else pytest.mark.exhaustive)
        for name in WHOLLY_FORGED + PARTLY_FORGED
    ],
)
def test_a_forger_is_convicted_at_once_alone_or_in_a_hostile_majority(name):
    settings = {"audit_rate": 1} if name in PARTLY_FORGED else {}
    with QuickNetwork(servers=3, trainers=3, adversaries=[name, name]) as network:
        client, pair, others = network.client(), network.hostile(), honest(network, "trainer")
        alone, colluding = (
            submit_with(client, network, cheats + others, **settings) for cheats in (pair[:1], pair)
        )
        assert_only_these_lose(alone, pair[:1])
        assert_only_these_lose(colluding, pair)
        assert all(run.wait().status == "completed" for run in (alone, colluding))


@pytest.mark.parametrize(
    "stages",
    [
        ("bad-activations", "bad-gradients"),
        pytest.param(("alie", "backdoor"), marks=pytest.mark.exhaustive),
        pytest.param((None, "bad-gradients"), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_stages_of_one_pipeline_cannot_cover_for_each_other(stages):
    with QuickNetwork(servers=1, trainers=2, adversaries=stages) as network:
        trainers = [node.address for node in network.of_role("trainer")]
        run = submit_with(network.client(), network, trainers, stages=2)
        assert_only_these_lose(run, network.hostile())


def test_silent_and_slow_trainers_go_unpaid_and_keep_their_bonds():
    with QuickNetwork(servers=3, trainers=3, adversaries=["silent", "slow"]) as network:
        client, late, others = network.client(), network.hostile(), honest(network, "trainer")
        runs = [
            submit_with(client, network, cast + others, round_timeout=ROUND_SECONDS)
            for cast in (late[:1], late[1:], late)
        ]
        for run in runs:
            result, attempt = run.wait(), first_attempt(run)
            for address in set(late) & set(attempt.outcome.verdicts):
                assert attempt.outcome.verdicts[address] is Verdict.ABSENT
            assert result.status == "completed" and not result.slashed
            assert others[0] in result.payouts and not set(late) & set(result.payouts)


@pytest.mark.parametrize(
    "name", ["alter-relay", pytest.param("withhold-relay", marks=pytest.mark.exhaustive)]
)
def test_a_server_that_spoils_its_relay_is_unpaid_and_frames_nobody(name):
    with QuickNetwork(servers=1, trainers=2, adversaries=[name]) as network:
        trainers, server = honest(network, "trainer"), network.hostile()
        settings = {"stages": 2, "round_timeout": 10}
        result = settle(submit_with(network.client(), network, trainers, server, **settings))
        assert not result.slashed and server[0] not in result.payouts
