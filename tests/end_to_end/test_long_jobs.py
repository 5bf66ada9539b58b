"""Following a job, choosing its round, and saving its model."""

import io
import json
import math
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from click.testing import CliRunner
from msgspec import structs
from safetensors.torch import load_file, save_file
from torch import nn

from tdml.core.tensors import pack
from tdml.protocol.state import AppealState, JobStatus
from tdml.protocol.terms import Ruling
from tdml.receipts.receipt import Receipt
from tdml.services.remote_job import RemoteJob
from tdml.storage.vault import Vault
from tdml_client import Client, Job, JobError, TdmlError, verify
from tdml_client.cli import main
from tdml_client.following.progress import position_of
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.end_to_end.trials import on_chain, said
from tests.wallets import seeded_wallet

pytestmark = pytest.mark.slow

HELD_OUT = blobs(300, seed=1)


def cross_entropy(output, target):
    return F.cross_entropy(output, target)


@pytest.fixture(scope="module")
def job(client):
    """Its last round has far too high a rate, so the second is its best."""
    model, calls = small_model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 8 else 100)

    def counted(output, target):
        calls.append(len(target))
        return {"ce": cross_entropy(output, target), "rows": len(target)}

    settings = {"optimizer": optimizer, "lr_schedule": schedule, "rounds": 3, "pipelines": 1}
    run = client.submit(
        small_job(model, validation=HELD_OUT, metrics={"all": counted}, keep="best", **settings)
    )
    calls.clear()
    followed = list(run.follow(retries=True))
    return SimpleNamespace(run=run, followed=followed, result=run.wait(), calls=calls)


@pytest.fixture
def check(network):
    return lambda folder, **options: verify(folder, network.rpc_url, network.contract, **options)


@pytest.fixture
def tdml(network):
    def command(*arguments, exit_code=0):
        where = ["--rpc-url", network.rpc_url, "--contract", network.contract]
        done = CliRunner().invoke(main, [*map(str, arguments), *where], catch_exceptions=False)
        assert done.exit_code == exit_code, done.output
        return done.output

    return command


def loss_of(state_dict):
    model = small_model()
    model.load_state_dict(state_dict)
    return pytest.approx(cross_entropy(model(HELD_OUT[0]), HELD_OUT[1]).item(), rel=1e-4)


def test_each_round_has_its_training_loss_and_its_metrics_computed_once(job):
    assert list(job.result.rounds) == job.followed == list(job.run.follow())
    assert job.calls == [300] * 3
    assert [each.step for each in job.followed] == [4, 8, 12]
    for each in job.followed:
        assert each.metrics == {"ce": pytest.approx(each.loss, rel=1e-4), "rows": 300}
    assert 0 < job.followed[1].train_loss < job.followed[0].train_loss < 1.5
    assert len(set(job.followed)) == 3


def test_keep_chooses_the_model_wherever_it_is_collected(job, client, tdml, tmp_path):
    best = job.followed[1]
    assert best.loss == min(each.loss for each in job.followed)
    assert (job.result.round, job.result.digest) == (2, best.digest)
    assert loss_of(job.result.state_dict) == best.loss
    attached = client.attach(job.run.id).wait()
    assert attached.digest == best.digest and attached.rounds[0].metrics == {}
    assert "from round 2" in tdml("fetch", job.run.id, "-o", tmp_path)
    assert loss_of(load_file(tmp_path / "model.safetensors")) == best.loss
    shown = tdml("status", job.run.id, "--follow")
    assert f"training loss {best.train_loss:.4f}" in shown and "model of round 2" in shown


def test_an_attached_run_takes_metrics_and_may_choose_by_one(job, client, caplog):
    result = client.attach(job.run.id, metrics={"ce": cross_entropy}, keep="max:ce").wait()
    assert result.round == 3 and result.rounds[0].metrics["ce"] == job.followed[0].metrics["ce"]
    assert client.attach(job.run.id, keep="min:ce").wait().round == 3
    assert "pass them to client.attach" in caplog.text


def test_a_metric_that_fails_does_not_cost_the_model(job, client, caplog):
    result = client.attach(job.run.id, metrics={"f1": lambda *_: 1 / 0}, keep="max:f1").wait()
    assert loss_of(result.state_dict) == job.followed[-1].loss
    assert all(math.isnan(each.metrics["f1"]) for each in result.rounds)
    assert "ZeroDivisionError" in caplog.text and "last good round, 3" in caplog.text


def test_an_earlier_rounds_folder_verifies_and_replays(job, check, tmp_path):
    folder = job.run.fetch(tmp_path, round=1, evidence=True)
    assert loss_of(load_file(folder / "model.safetensors")) == job.followed[0].loss
    found = check(folder, replay=True)
    assert (found.problems, found.rounds, found.aggregates) == ((), 1, 1)
    assert found.model == job.followed[0].digest and found.rerun == found.segments == 4
    assert said(found.notes, "round 1 of 3")
    receipt = Receipt.read((folder / "receipt.json").read_bytes())
    for other in (None, 0, 2, 3, 4, -1):
        forged = structs.replace(receipt, chosen_round=other)
        (folder / "receipt.json").write_bytes(forged.to_bytes())
        assert not check(folder).ok


def test_the_last_rounds_receipt_keeps_the_first_format(job, check, tdml, tmp_path):
    tdml("fetch", job.run.id, "--round", 3, "-o", tmp_path)
    assert json.loads((tmp_path / "receipt.json").read_text())["version"] == 1
    assert check(tmp_path).model == job.followed[-1].digest


def test_a_bad_round_is_named_with_the_good_ones(job, tdml, tmp_path):
    for round, message in [
        (0, "no model of round 0. Choose from 1 to 3"),
        (4, "no model of round 4. Choose from 1 to 3"),
        (-1, "Choose from 1 to 3"),
        (True, "round is True. Give a round's number"),
        (1.5, "round is 1.5"),
        ("worst", "round is 'worst'"),
        ("max:f1", r"no value of 'f1' among its metrics \(ce, rows\)"),
    ]:
        with pytest.raises(TdmlError, match=message):
            job.run.fetch(tmp_path, round=round)
    with pytest.raises(TdmlError, match="no peft adapter"):
        job.run.fetch(tmp_path, adapter_only=True)
    assert not list(tmp_path.iterdir())
    assert "best or last" in tdml("fetch", job.run.id, "--round", "worst", exit_code=2)


def test_no_round_is_chosen_from_one_that_fell_on_appeal_onwards(job):
    state = on_chain(job.run)
    won = AppealState(1, state.client, 2, 1, None, 0, 0, state.posted, ruling=Ruling.OVERTURNED)
    state = structs.replace(state, appeals=(won,))
    assert [job.run._history.choose(state, way) for way in (None, "last", "max:ce")] == [1, 1, 1]
    with pytest.raises(TdmlError, match=r"round 2 .* fell on appeal.* Choose from 1 to 1"):
        job.run._history.choose(state, 3)


def test_a_tracker_is_checked_at_the_call_and_gets_each_round(job):
    with pytest.raises(TdmlError, match="report_to has 'comet'"):
        job.run.follow(report_to="comet")
    logged = []
    writer = SimpleNamespace(add_scalar=lambda *given: logged.append(given), flush=lambda: None)
    list(job.run.follow(report_to=writer))
    assert [(step, value) for name, value, step in logged if name == "eval/ce"] == [
        (each.step, each.metrics["ce"]) for each in job.followed
    ]


def test_the_time_left_follows_the_pace_so_far(job):
    state, recipe = on_chain(job.run), job.run._downloads.spec.recipe

    def at(attempt, opened, closed=None):
        stamp = structs.replace(attempt.opened, timestamp=closed or 0)
        outcome = closed and structs.replace(attempt.outcome, at=stamp)
        opened = structs.replace(attempt.opened, timestamp=opened)
        return structs.replace(attempt, opened=opened, sealed=None, outcome=outcome)

    one, two, _ = state.history
    first = structs.replace(
        state, status=JobStatus.TRAINING, rounds_done=0, history=(), current=at(one, 100)
    )
    second = structs.replace(
        first, rounds_done=1, history=(at(one, 100, 140),), current=at(two, 140)
    )
    found = [
        position_of(*each)
        for each in [
            (first, recipe, 0, 101),
            (first, recipe, 2, 110),
            (second, recipe, 1, 150),
            (second, recipe, 99, 900),
            (second, None, 0, 150),
        ]
    ]
    assert [(each.done, each.total, each.seconds_left) for each in found] == [
        *((0, 12, None), (2, 12, 50), (5, 12, 70), (8, 12, 40), (1, 3, 70))
    ]


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """What stays on the screen, once each erased line is gone."""
        text = re.sub(r"\x1b\[(\?25[hl]|[\d;]*m)", "", self.getvalue())
        text = re.sub(r"\n\r\x1b\[1A\x1b\[2K", "\x1b[2K", text)
        return [line.rpartition("\x1b[2K")[2] for line in text.removesuffix("\n").split("\n")]


def test_the_bar_shows_in_a_terminal_only_and_leaves_the_users_lines_alone(
    job, client, monkeypatch, capsys
):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    list(job.run.follow())
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    job.run.wait(progress=False)
    assert not screen.getvalue()
    for each in job.run.follow():
        print("round", each.number, file=screen)
    assert "Job " in screen.getvalue() and screen.lines() == ["round 1", "round 2", "round 3"]

    # A validator that never answers about progress holds nothing up.
    monkeypatch.setattr(RemoteJob, "steps_done", lambda *_: released.wait(120) and None)
    released = threading.Event()
    try:
        run = client.submit(small_job(pipelines=1))
        assert run.wait(60).status == "completed"
    finally:
        released.set()
    assert "/8 steps" in screen.getvalue() and screen.lines()[3:] in ([], [""])


def language_model():
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 8192}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def test_frozen_weights_are_downloaded_only_where_they_are_lacking_and_needed(
    network, check, tdml, tmp_path, monkeypatch
):
    received, ingest = [], Vault.ingest

    def counting(vault, digest, pieces, limit_bytes):
        ingest(vault, digest, (received.append(len(p)) or p for p in pieces), limit_bytes)

    def downloaded():
        total = sum(received)
        received.clear()
        return total

    monkeypatch.setattr(Vault, "ingest", counting)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    model, ids = peft.get_peft_model(language_model(), config), torch.randint(16, (24, 8))
    frozen_bytes = sum(each.nbytes for each in model.parameters() if not each.requires_grad)
    rows = {"input_ids": ids, "labels": ids}
    settings = {"loss": None, "batch_size": 4, "rounds": 2, "steps_per_round": 2}
    metrics = {"top": lambda output, target: output.max()}
    run = network.client().submit(Job(model, train=rows, metrics=metrics, **settings))
    with torch.no_grad():  # the job's frozen weights are no longer the model's
        model.get_input_embeddings().weight.zero_()

    result = run.wait()
    result.save_pretrained(tmp_path / "saved")
    fetched = run.fetch(tmp_path / "fetched")
    assert 0 < downloaded() < frozen_bytes / 20
    model.load_state_dict(result.state_dict)
    assert model.get_input_embeddings().weight.any()

    with network.client() as other:
        saved = other.attach(run.id).wait()
        saved.save_pretrained(tmp_path / "attached")
    assert 0 < downloaded() < frozen_bytes / 5  # most of it is the job's graph
    with pytest.raises(TdmlError, match="holds only the adapter"):
        saved.state_dict  # noqa: B018
    tdml("fetch", run.id, "--adapter-only", "-o", small := tmp_path / "small")
    assert 0 < downloaded() < frozen_bytes / 5
    assert sum(path.stat().st_size for path in small.iterdir()) < frozen_bytes / 5
    with network.client() as other:
        unread = other.attach(run.id).wait()
    assert downloaded() > frozen_bytes
    assert type(unread.state_dict) is dict
    torch.testing.assert_close(unread.state_dict, result.state_dict, rtol=0, atol=0)

    expected = model.eval()(ids).logits
    assert not torch.allclose(language_model().eval()(ids).logits, expected)
    for name in ("saved", "attached", "fetched", "small"):
        loaded = peft.PeftModel.from_pretrained(language_model(), tmp_path / name)
        torch.testing.assert_close(loaded.eval()(ids).logits, expected)

    assert check(fetched).ok and check(small).ok
    _, *rest = (weights := load_file(small / "model.safetensors"))
    for forged in ({key: weights[key] for key in rest}, weights | {rest[0]: weights[rest[0]] + 1}):
        (small / "model.safetensors").write_bytes(b"".join(pack(forged)))
        assert said(check(small).problems, "the model is not the one")
    (fetched / "adapter_config.json").write_text("{}")
    assert (found := check(fetched)).ok and said(found.notes, "adapter_config.json", "changed")
    changed = shutil.copytree(fetched, tmp_path / "changed") / "adapter_model.safetensors"
    save_file({key: value + 1 for key, value in load_file(changed).items()}, changed)
    assert said(check(changed.parent).problems, "adapter_model.safetensors does not hold")
    (changed.parent / "attachment.json").unlink()
    assert said(check(changed.parent).problems, "attachment.json")


def test_a_folder_that_the_command_fetches_loads_with_from_pretrained(
    client, tdml, check, tmp_path
):
    model, ids = language_model(), torch.randint(16, (24, 8))
    rows = {"input_ids": ids, "labels": ids}
    run = client.submit(Job(model, train=rows, loss=None, batch_size=4, rounds=1))
    model.load_state_dict(run.wait().state_dict)
    tdml("fetch", run.id, "-o", tmp_path, "--evidence")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(ids).logits, model.eval()(ids).logits)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert check(tmp_path, replay=True).problems == ()


def test_threads_submit_at_once_through_one_client_or_several(network, client):
    shared = nn.Sequential(nn.Linear(12, 8), nn.Dropout(0.5), nn.Linear(8, 3))
    jobs = [small_job(shared, pipelines=1, rounds=1, metrics={"ce": cross_entropy})] * 4
    clients, together = [client, client, network.client(), network.client()], threading.Barrier(5)
    rows, layer, before = blobs(8)[0], nn.Linear(12, 3), sys.stderr

    def train(client, job):
        together.wait()
        run = client.submit(job)
        return run.id, run.wait(200)

    def predict():
        together.wait()
        return client.predict(layer, rows)

    with ThreadPoolExecutor(5) as pool:
        predicted = pool.submit(predict)
        results = dict(pool.map(train, clients, jobs))
    assert len(results) == 4 and len({each.digest for each in results.values()}) == 1
    assert len({each.rounds[0].metrics["ce"] for each in results.values()}) == 1
    torch.testing.assert_close(predicted.result(), layer(rows))
    assert sys.stderr is before and shared.training


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bond": "200000 ether"}, "bond of 200,?000 ether .* whole stake .* Lower bond"),
        ({"audit_rate": 1e-4, "budget": "1000 ether"}, "Raise audit_rate, lower budget"),
        (
            {"bond": "50000 ether", "rounds": 10_000, "budget": "10000000 ether"},
            "what it can award.* Lower budget",
        ),
        ({"metrics": {"f1": lambda pair: 1}}, "The metric 'f1' fails"),
    ],
)
def test_what_cannot_work_is_refused_before_the_upload(client, settings, message, monkeypatch):
    monkeypatch.delattr("tdml_client.submission.upload_job")
    with pytest.raises(JobError, match=message):
        client.submit(small_job(nn.Linear(12, 3), **settings))


def test_a_stranger_follows_without_the_private_figures(job, network):
    with Client(network.rpc_url, network.contract, seeded_wallet()) as stranger:
        rounds = list(stranger.attach(job.run.id).follow())
        assert [(r.loss, r.train_loss) for r in rounds] == [(r.loss, None) for r in job.followed]
        with pytest.raises(TdmlError, match="only its owner"):
            stranger.attach(job.run.id, metrics={"ce": cross_entropy})
