"""Portable jobs on machines that could not replay each other's native work."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.arithmetic.portable.kernel import allow_compiled
from tdml.core import digest_of
from tdml.core.tensors import pack
from tdml.protocol.metadata import listing_of, portable_pool
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Ruling
from tdml_client import Job, JobError, JobWarning
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.end_to_end.machines import AVX2, SECOND_TORCH, SSE, Machine, MixedNetwork
from tests.end_to_end.networks import assert_books_balance
from tests.end_to_end.trials import (
    PATIENCE_SECONDS,
    first_attempt,
    honest,
    node_called,
    on_chain,
    reason_for,
    said,
    submit_with,
)
from tests.rpc.calls import wait_until
from tests.training.harness import Trial

pytestmark = pytest.mark.slow

INSTRUCTION_SETS = {"AVX512": 3, "AVX2": 2}.get(torch.backends.cpu.get_cpu_capability(), 1)
OLD = Machine(SSE | {"TDML_BACKENDS": ""})
COMMON = Machine(AVX2 | {"TDML_BACKENDS": "fused"}, threads=2)


@pytest.fixture(autouse=True)
def _nothing_compiles_here():
    allow_compiled(False)
    yield
    allow_compiled(True)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, maps):
        tokens = maps.flatten(2)
        mixed = F.scaled_dot_product_attention(*self.project(self.norm(tokens)).chunk(3, -1))
        return (tokens + mixed).flatten(1)


def mixed_job(**settings):
    """Convolution, norms, attention, dropout, AdamW, clipping and a schedule, in three stages."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(Attending(), nn.Dropout(0.1), nn.Linear(128, 32), nn.GELU(), nn.Linear(32, 3)),
    )
    rows, labels = blobs(96, features=64)
    images = rows.view(-1, 1, 8, 8)
    return Job(
        model,
        train=(images[:64], labels[:64]),
        validation=(images[64:], labels[64:]),
        loss=F.cross_entropy,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
        batch_size=16,
        rounds=2,
        steps_per_round=2,
        pipelines=1,
        stages=3,
        lr_schedule="cosine",
        clip_norm=1.0,
        audit_rate=1,
        arithmetic="portable",
        **settings,
    )


def digest(state_dict):
    return digest_of(pack(dict(sorted(state_dict.items()))))


def log_of(node):
    return (node.home / "log").read_text().splitlines()


def verified_on(machine, network, folder):
    command = [sys.executable, "-m", "tdml_client.cli", "verify", folder, "--replay", "--json"]
    done = subprocess.run(
        [*command, "--rpc-url", network.rpc_url],
        env=os.environ | machine.variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def assert_one_digest_and_only_the_cheat_slashed(network, laptop, folder):
    """Returns the profiles of the honest trainers."""
    expected = Trial(mixed_job()).train()
    run = network.client().submit(mixed_job())
    (cheat,), sound = network.hostile(), honest(network, "trainer")
    assert reason_for(first_attempt(run), cheat) is Reason.REPLAY_MISMATCH
    ended = on_chain(run, lambda job: len(job.convicted) > 1 or not job.running)
    assert set(ended.convicted) == {cheat}
    result = run.wait()
    assert result.status == "completed"
    assert digest(result.state_dict) == digest(expected)
    assert list(result.slashed) == [cheat] and set(sound) <= set(result.payouts)
    assert_books_balance(result)
    found = verified_on(laptop, network, run.fetch(folder, evidence=True))
    assert found["rerun"] == found["segments"] == 3 * 2 * 2
    assert json.loads((folder / "receipt.json").read_text())["body"]["arithmetic"] == "portable"
    profiles = [listing_of(run._session.watch.ledger.nodes[each]).profiles[0] for each in sound]
    assert len({each.instructions for each in profiles}) == INSTRUCTION_SETS
    return profiles


def test_unlike_machines_give_one_digest_and_convict_only_the_cheat(tmp_path):
    with MixedNetwork(
        validators=[None],
        servers=[None],
        trainers=[None, None, COMMON, OLD],
        adversaries=["false-profile"],
    ) as network:
        laptop = Machine(AVX2 | {"TDML_BACKENDS": "int8"})
        assert_one_digest_and_only_the_cheat_slashed(network, laptop, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_so_do_two_versions_of_pytorch_with_their_fused_backends(tmp_path):
    if not (SECOND_TORCH / ".installed").exists():
        pytest.skip("`make second-torch` installs the other version.")
    other = Machine(COMMON.environment, COMMON.threads, second_torch=True)
    with MixedNetwork(
        validators=[None],
        servers=[None],
        trainers=[None, None, other, OLD],
        adversaries=["false-profile"],
    ) as network:
        warm_up = {"stages": 3, "arithmetic": "portable"}
        submit_with(network.client(), network, honest(network, "trainer"), **warm_up).wait()

        def backends():
            lines = (line for node in network.nodes for line in log_of(node))
            return [line.rpartition(": ")[2] for line in lines if "Backends for" in line]

        wait_until(lambda: len(backends()) == 4, 1200)
        assert "fused" in backends()[0] and backends()[2:] == ["fused.", "none."]
        laptop = Machine(SSE | {"TDML_BACKENDS": "int8"}, second_torch=True)
        profiles = assert_one_digest_and_only_the_cheat_slashed(network, laptop, tmp_path)
    assert len({each.build for each in profiles}) == 2


@pytest.fixture(scope="module")
def strangers():
    """No four validators are alike. One validator and one trainer flush denormal numbers."""
    broken = Machine(preload=("tests.end_to_end.machines:flush_denormals",))
    with MixedNetwork(
        validators=[None, None, COMMON, OLD, broken],
        servers=[COMMON, OLD],
        trainers=[None, COMMON, OLD, broken],
        adversaries=["blind", "false-profile"],
    ) as network:
        network.blind, (network.fair, *_) = (
            node_called(network, "blind"),
            honest(network, "validator"),
        )
        network.sound = honest(network, "trainer")[:2]
        yield network


@pytest.mark.exhaustive
def test_a_node_that_fails_the_tests_says_why_and_is_left_out(strangers):
    broken = [strangers.of_role(role)[-1] for role in ("validator", "trainer")]
    for node in broken:
        assert said(log_of(node), "It takes no portable job", "denormal")
    client = strangers.client()
    with pytest.raises(JobError, match=r"would not take the job: .*known-answer tests"):
        client.submit(small_job(arithmetic="portable", validator=broken[0].address))
    allow = [broken[1].address, *honest(strangers, "server")]
    quote = client.quote(small_job(arithmetic="portable", pipelines=1, allow=allow))
    assert said(quote.warnings, "No trainer")


@pytest.mark.exhaustive
def test_a_validator_declines_what_fails_only_in_training_before_anyone_applies(
    strangers, monkeypatch
):
    class Narrowing(nn.Module):
        def forward(self, rows):
            return rows.bfloat16().float() if self.training else rows

    monkeypatch.setattr("tdml_client.preparation.check_portability", lambda *_: None)
    model = nn.Sequential(*small_model(), Narrowing())
    run = strangers.client().submit(small_job(model, arithmetic="portable"))
    with pytest.raises(JobError, match=r"declined.*bfloat16"):
        run.wait()
    ended = on_chain(run)
    assert not ended.applicants and ended.refund == ended.budget


@pytest.mark.exhaustive
def test_a_panel_drawn_from_unlike_machines_convicts_a_cheat_and_clears_the_honest(strangers):
    cheat, sound = node_called(strangers, "false-profile"), strangers.sound[1]
    settings = {"arithmetic": "portable", "validator": strangers.blind, "appeal_window": 3600}
    run = submit_with(strangers.client(), strangers, [cheat, sound], **settings)
    assert first_attempt(run).outcome.verdicts[cheat].paid
    assert on_chain(run).terms.panel_pool == portable_pool(2)
    assert [run.appeal(1, seat) for seat in (sound, cheat)] == ["upheld", "overturned"]
    job = on_chain(run)
    assert set(job.convicted) == {cheat}
    for appeal, ruling in zip(job.appeals, (Ruling.UPHELD, Ruling.OVERTURNED), strict=True):
        assert appeal.votes == dict.fromkeys(honest(strangers, "validator")[:3], ruling)


@pytest.mark.exhaustive
def test_gradient_mode_gives_one_model_whoever_computes(strangers, client, tmp_path):
    settings = {"mode": "gradient", "servers": 2, "arithmetic": "portable-fast", "audit_rate": 1}
    alike = client.submit(small_job(rounds=1, **settings)).wait()
    settings |= {"validator": strangers.fair, "standby": honest(strangers, "validator")[2]}
    allow = strangers.sound + honest(strangers, "server")
    run = strangers.client().submit(small_job(rounds=1, allow=allow, **settings))
    result = run.wait()
    assert set(result.rounds[-1].verdicts.values()) == {"accepted"} and not result.slashed
    assert digest(result.state_dict) == digest(alike.state_dict)
    found = verified_on(OLD, strangers, run.fetch(tmp_path, evidence=True))
    assert found["rerun"] == found["segments"] > 0


@pytest.mark.exhaustive
def test_a_map_job_and_an_extension_do_too(strangers, client):
    model, (rows, _), own = small_model(), blobs(41), strangers.client()
    settings = {"arithmetic": "portable", "audit_rate": 1, "pipelines": 2}
    named = {"validator": strangers.fair, "allow": strangers.sound + honest(strangers, "server")}
    outputs = own.predict(model, rows, batch_size=8, **settings, **named)
    assert torch.equal(outputs, client.predict(model, rows, batch_size=8, **settings))
    torch.testing.assert_close(outputs, model(rows).detach(), rtol=1e-4, atol=1e-4)

    (first := own.submit(small_job(rounds=1, **settings, **named))).wait()
    extended = own.extend(first, rounds=1).wait()
    assert digest(extended.state_dict) == digest(Trial(small_job(rounds=2, **settings)).train())


@pytest.mark.exhaustive
def test_a_native_job_that_they_cannot_staff_says_so_and_costs_them_no_gas(strangers):
    client, allow = strangers.client(), strangers.sound[1:] + honest(strangers, "server")
    job = small_job(pipelines=1, validator=strangers.fair, allow=allow, hire_timeout=30)
    told = 'Exact replay is impossible.*arithmetic="portable"'
    assert said(client.quote(job).warnings, "can hire 0", 'arithmetic="portable"')
    with pytest.warns(JobWarning, match=told):
        run = client.submit(job)
    with pytest.raises(JobError, match=f"(?s){told}"):
        run.wait(PATIENCE_SECONDS)
    ended = on_chain(run)
    assert not ended.dismissals and allow[0] not in ended.applicants
