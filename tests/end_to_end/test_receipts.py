import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file
from torch import nn

from tdml.core import TdmlError, decode
from tdml.judging.consistency import finding_flaw, report_flaws, selection_flaw
from tdml.judging.context import RoundContext, Stores
from tdml.judging.report import Audit, FraudProof
from tdml.judging.review import Review
from tdml.proof.executor import InlineExecutor
from tdml.protocol.metadata import notice_of
from tdml.protocol.reasons import Reason
from tdml.protocol.settlement import settlement_due
from tdml.protocol.terms import Verdict
from tdml.receipts.receipt import Receipt, reports_of
from tdml.training.evaluation import Score
from tdml.training.spec import JobSpec
from tdml_client.evidence import open_evidence
from tdml_client.verification import verify
from tests.end_to_end.jobs import small_job
from tests.end_to_end.trials import on_chain, said

pytestmark = pytest.mark.slow


class Awkward(nn.Module):
    """With a tied weight, running statistics, and a buffer that its state dict leaves out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("scale", torch.rand(12), persistent=False)
        self.body = nn.Sequential(
            *(nn.Linear(12, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1)),
            *(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)),
        )
        self.body[6].weight = self.body[4].weight

    def forward(self, rows):
        return self.body(rows * self.scale)


@pytest.fixture(scope="module")
def run(client):
    run = client.submit(small_job(Awkward(), stages=2, top_k=1, outer_momentum=0.5))
    run.wait()
    return run


@pytest.fixture(scope="module")
def fetched(run, tmp_path_factory):
    return run.fetch(tmp_path_factory.mktemp("fetched"), evidence=True)


@pytest.fixture
def folder(fetched, tmp_path):
    return shutil.copytree(fetched, tmp_path / "copy")


@pytest.fixture
def check(network):
    return lambda folder, **options: verify(folder, network.rpc_url, network.contract, **options)


@pytest.fixture
def flipped(check):
    def check_with_one_bit_flipped(folder, path, position):
        original = path.read_bytes()
        changed = bytearray(original)
        changed[position] ^= 1
        path.write_bytes(changed)
        found = check(folder)
        path.write_bytes(original)
        assert not found.ok, (path.name, original[max(0, position - 30) : position + 1])
        return found

    return check_with_one_bit_flipped


@pytest.fixture
def first_round(run, fetched):
    """The first round's case, outcome and report."""
    job, receipt = on_chain(run), Receipt.read((fetched / "receipt.json").read_bytes())
    attempt, report = next(reports_of(job, receipt.documents))
    spec = decode(receipt.documents[job.terms.spec].encode(), JobSpec)
    with open_evidence(fetched) as blobs:
        stores = Stores(blobs, blobs, {}, blobs)
        context = RoundContext(receipt.domain, job.id, notice_of(job), spec, attempt, stores)
        yield context, attempt.outcome, report


def test_an_honest_job_verifies_and_replays_in_full(fetched, check):
    before, random_state = sorted(fetched.rglob("*")), torch.get_rng_state()
    found = check(fetched, replay=True)
    assert (found.ok, found.problems) == (True, ())
    assert (found.rounds, found.aggregates) == (2, 2)
    assert found.rerun == found.segments == 2 * 2 * 4
    assert 4 <= found.replayed <= found.segments and found.screened == 0
    assert sorted(fetched.rglob("*")) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    Awkward().load_state_dict(load_file(fetched / "model.safetensors"))


def test_without_evidence_it_says_what_it_could_not_check(run, network, check, tmp_path):
    run.fetch(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "receipt.json"]
    found = verify(tmp_path, network.rpc_url)
    assert found.ok and (found.aggregates, found.rerun) == (0, 0)
    assert said(found.notes, "aggregates and scores were not checked")
    assert said(found.notes, "No training was replayed")
    assert said(found.notes, network.contract, "receipt's own choice", "as --contract")
    assert said(check(tmp_path, replay=True).problems, "Replay needs evidence")
    receipt = json.loads((tmp_path / "receipt.json").read_text())
    assert receipt["version"] == 1
    assert f"{found.replayed} of the 16 segments" in receipt["body"]["summary"]


def test_a_copy_that_lost_its_evidence_and_was_saved_again_says_what_was_checked(folder, check):
    path = folder / "receipt.json"
    saved = json.dumps(json.loads(path.read_bytes()), indent=4, sort_keys=True)
    path.write_text(saved, "utf-16", newline="\r\n")
    shutil.rmtree(folder / "evidence")
    found = check(folder)
    assert (found.problems, found.aggregates) == ((), 0)
    assert said(found.notes, "reports were checked", "scores were not checked", "evidence folder")
    assert check(folder, replay=True).problems == (
        "Replay needs evidence, and the folder has none.",
    )


def test_one_changed_byte_in_the_model_fails(folder, run, flipped):
    path = folder / "model.safetensors"
    size, validator = path.stat().st_size, on_chain(run).terms.validator
    for position in [0, 20, *range(size // 4, size, size // 8), size - 1]:
        assert said(flipped(folder, path, position).problems, "Round 2", validator)


def test_one_changed_byte_in_the_receipt_fails(folder, flipped):
    path = folder / "receipt.json"
    ends = [at for at, byte in enumerate(path.read_bytes()) if byte == ord("\n")]
    for end in [*random.Random(0).sample(ends[1:], 16), ends[-1] + 3]:
        flipped(folder, path, end - 3)  # the last character of most values


@pytest.mark.exhaustive
def test_no_line_of_the_receipt_goes_unchecked(folder, flipped):
    path, start = folder / "receipt.json", 0
    for line in path.read_bytes().splitlines(keepends=True):
        for offset in {max(0, len(line) - back) for back in (3, 4, len(line) // 2)}:
            flipped(folder, path, start + offset)
        start += len(line)


def test_a_changed_report_names_its_round_and_validator(folder, run, flipped):
    path, job = folder / "receipt.json", on_chain(run)
    report = path.read_bytes().index(f'"{job.history[0].outcome.report}": "'.encode())
    position = path.read_bytes().index(b"findings", report)
    assert said(flipped(folder, path, position).problems, "Round 1", job.terms.validator)


def test_a_changed_update_names_its_round_and_trainer(folder, first_round, check, flipped):
    context, _, report = first_round
    trainer, delivery = Review(context, report, InlineExecutor()).deliveries.popitem()
    path = folder / "evidence" / next(iter(delivery.update.parts.values()))
    assert said(flipped(folder, path, -1).problems, "Round 1", trainer, "changed")
    path.unlink()
    assert said(check(folder).problems, "Round 1", trainer, "missing")


@pytest.mark.exhaustive
def test_no_stored_blob_goes_unchecked(folder, flipped):
    for path in (folder / "evidence").iterdir():
        assert said(flipped(folder, path, path.stat().st_size // 2).problems, path.name, "0x")


def test_fetching_again_mends_the_evidence(folder, run, check):
    min((folder / "evidence").iterdir()).write_bytes(b"damaged")
    assert check(run.fetch(folder, evidence=True)).ok


def test_a_folder_without_a_receipt_is_refused(check, tmp_path):
    with pytest.raises(TdmlError, match="no receipt"):
        check(tmp_path)


def test_payouts_are_recomputed_from_the_verdicts(run):
    job = on_chain(run)
    assert settlement_due(job) == (job.payouts, {})
    first = job.history[0]
    trainer = first.seats[-1].address
    verdicts = first.outcome.verdicts | {trainer: Verdict.UNVERIFIED}
    unpaid = structs.replace(first, outcome=structs.replace(first.outcome, verdicts=verdicts))
    payouts, _ = settlement_due(structs.replace(job, history=(unpaid, *job.history[1:])))
    assert payouts[trainer] == job.payouts[trainer] - first.wages[trainer]


def test_a_report_cannot_bend_the_draw_or_the_verdicts(first_round):
    context, outcome, report = first_round
    seat = context.workers[0]
    honest = report.finding(seat.address)

    def flaw(on_chain=honest.reason, **changes):
        verdicts, reasons = {seat.address: on_chain.verdict}, {seat.address: on_chain}
        closed = structs.replace(outcome, verdicts=verdicts, reasons=reasons)
        return finding_flaw(context, closed, seat, structs.replace(honest, **changes))

    assert flaw() is None
    assert "the draw" in flaw(sampled=((honest.sampled[0] + 1) % 4,))
    assert "not replayed" in flaw(audit=Audit())
    assert "only screened" in flaw(audit=structs.replace(honest.audit, exact=False))
    assert "not the one on the chain" in flaw(reason=Reason.NO_EXACT_REPLAY)
    invented = Audit(fraud_proof=FraudProof(0, "0" * 64, ("0" * 64,) * 3))
    for reason in (Reason.REPLAY_MISMATCH, Reason.EQUIVOCATION, Reason.MISSED_CHALLENGE):
        assert "no valid fraud proof" in flaw(reason, reason=reason, audit=invented)


def test_a_chain_that_misquotes_a_signature_or_the_secret_is_noticed(first_round):
    context, outcome, report = first_round
    assert not list(report_flaws(context, outcome, report))
    assert said(report_flaws(context, structs.replace(outcome, secret=bytes(32)), report), "secret")
    one, other = list(context.attempt.commitments)[:2]
    borrowed = structs.replace(
        context.attempt, commitments={one: context.attempt.commitments[other]}
    )
    assert said(report_flaws(replace(context, attempt=borrowed), outcome, report), one, "signature")


def test_a_report_cannot_bend_the_scores_or_the_selection(first_round):
    context, outcome, report = first_round
    (loser,) = set(report.eligible) - set(report.aggregated)

    def scored(loss):
        return structs.replace(report, scores=report.scores | {loser: Score(loss)})

    def score_flaw(report):
        return Review(context, report, InlineExecutor()).score_flaw()

    combiner = context.mode.combiner_type(context, InlineExecutor())
    assert "the rule selects" in selection_flaw(combiner, outcome, scored(0.0))
    narrowed = structs.replace(report, eligible=report.aggregated)
    assert "are eligible" in selection_flaw(combiner, outcome, narrowed)
    assert score_flaw(scored(report.scores[loser].loss * 1.00001)) is None
    assert f"pipeline {loser}" in score_flaw(scored(report.scores[loser].loss * 1.01))
    assert "the model" in score_flaw(structs.replace(report, score=Score(report.score.loss / 2)))
