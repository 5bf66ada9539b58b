"""Serving on real processes, sockets and contracts."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from tdml_client import JobError, TdmlError
from tdml_client.cli import main
from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.end_to_end.networks import QuickNetwork

pytestmark = pytest.mark.slow

ROWS = blobs(70)[0]
QUICK = {"batch_size": 4, "window": 5, "duration": "10m"}
MODEL_FILE = """
from tests.end_to_end.jobs import blobs, small_model
model, example = small_model(), blobs(2)[0]
"""


def assert_answers_right(service, rows=ROWS, model=None, **tolerances):
    due = (model or small_model())(rows).detach()
    torch.testing.assert_close(service.predict(rows), due, **tolerances)


def job_of(client, number):
    client._session.watch.catch_up()
    return client.attach(number)._job


def assert_nobody_lost_anything(client, service):
    cost, job = service.wait(60), job_of(client, service.id)
    assert not (job.convicted or job.slashed or service.convictions)
    assert 0 < cost == job.budget - job.refund


def fetch(url, body=None, **headers):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.load(answer)


def infer(served, rows, **headers):
    given = {"name": "input", "datatype": "FP32", "shape": list(rows.shape), "data": rows.tolist()}
    url = f"{served['url']}/v2/models/{served['name']}/infer"
    (output,) = fetch(url, {"inputs": [given]}, **headers)["outputs"]
    return torch.tensor(output["data"]).view(output["shape"])


def tdml(network, *arguments):
    place = "--rpc-url", network.rpc_url, "--contract", network.contract
    return CliRunner().invoke(main, [*map(str, arguments), *place], catch_exceptions=False)


@contextmanager
def serving_command(network, *arguments):
    place = "--rpc-url", network.rpc_url, "--contract", network.contract
    usual = "--port", "0", "--window", "5", "--batch-size", "4", "--json"
    command = [sys.executable, "-m", "tdml_client.cli", "serve", *arguments, *place, *usual]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not said.endswith("}\n"):
                line = process.stdout.readline()
                assert line, "The command ended."
                said += line
            yield process, json.loads(said)
        finally:
            process.kill()


@pytest.mark.main_case
def test_a_lying_replica_is_slashed_and_replaced_and_its_owner_told_what_it_answered():
    with QuickNetwork(servers=2, trainers=3, adversaries=["wrong-answer"]) as network:
        client, (liar,), model = network.client(), network.hostile(), small_model()
        with client.serve(model, example=ROWS[:1], replicas=2, audit_rate=1, **QUICK) as service:
            answers, due = {}, model(ROWS[:3]).detach()

            def is_convicted():
                name = f"request-{len(answers)}"
                answers[name] = service.predict(ROWS[:3], id=name)
                return service.convictions

            eventually(is_convicted, 60)
            (conviction,) = service.convictions
            wrong = {name for name, each in answers.items() if (each - due).abs().max() > 1e-6}
            assert conviction.seat == liar and conviction.complete
            assert wrong and wrong <= set(conviction.requests) <= set(answers)
            assert conviction.wrong_requests and set(conviction.wrong_requests) <= set(answers)

            eventually(lambda: service.replicas == 2, 60)
            assert_answers_right(service)
        cost, job = service.wait(60), job_of(client, service.id)
        assert job.end_reason == "cancelled" and job.slashed == {liar: job.terms.bond}
        assert cost + job.refund == job.budget and not job.payouts.get(liar)
        honest = {node.address for node in network.of_role("trainer")} - {liar}
        assert all(job.payouts[address] > 0 for address in honest)
        with pytest.raises(TdmlError, match="not running"):
            service.predict(ROWS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arithmetic", ["native", "portable"])
def test_replicas_of_two_stages_answer_right_and_pass_every_audit(client, arithmetic):
    settings = QUICK | {"stages": 2, "audit_rate": 1, "arithmetic": arithmetic}
    with client.serve(small_model(), example=ROWS, replicas=2, **settings) as service:
        assert_answers_right(service, atol=1e-4, rtol=0)
        eventually(lambda: service.cost)
        assert_answers_right(service, ROWS[:1], atol=1e-4, rtol=0)
    assert_nobody_lost_anything(client, service)


@pytest.mark.exhaustive
def test_no_request_is_lost_while_replicas_are_added_removed_and_killed():
    with QuickNetwork(servers=2, trainers=3) as network, ThreadPoolExecutor(2) as callers:
        client, model, done = network.client(), small_model(), threading.Event()
        with client.serve(model, example=ROWS, **QUICK) as service:

            def keep_calling():
                while not done.wait(0.02):
                    assert_answers_right(service, ROWS[:6], model)

            calls = [callers.submit(keep_calling) for _ in range(2)]
            try:
                for replicas in (2, 1, 2):
                    service.scale(replicas)
                    assert service.replicas == replicas
                (victim,) = job_of(client, service.id).current.pipelines[0].trainers
                os.kill(next(n.pid for n in network.nodes if n.address == victim), signal.SIGKILL)
                eventually(lambda: not job_of(client, service.id).seat(victim), 60)
                eventually(lambda: service.replicas == 2, 60)
            finally:
                done.set()
            for call in calls:
                call.result()
            with pytest.raises(JobError, match="max_replicas"):
                service.scale(3)
        assert_nobody_lost_anything(client, service)


@pytest.mark.exhaustive
def test_a_service_ends_when_its_duration_is_over(client):
    service = client.serve(small_model(), example=ROWS, **QUICK | {"duration": 2})
    assert_nobody_lost_anything(client, service)


@pytest.mark.exhaustive
def test_a_port_that_is_taken_is_refused_before_payment(client):
    jobs = set(client._session.watch.ledger.jobs)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(TdmlError, match="listen"):
        client.serve(small_model(), example=ROWS, port=taken.getsockname()[1])
    client._session.watch.catch_up()
    assert set(client._session.watch.ledger.jobs) == jobs


@pytest.mark.exhaustive
def test_version_1_of_the_contracts_is_refused():
    class OldNetwork(QuickNetwork):
        _versions = (1,)

    with OldNetwork(servers=1, trainers=1) as network, pytest.raises(JobError, match="version 2"):
        network.client().serve(small_model(), example=ROWS)


@pytest.mark.exhaustive
def test_the_command_serves_a_jobs_model_which_the_other_commands_and_the_api_describe(
    network, client, tmp_path
):
    model, run = small_model(), client.submit(small_job(name="three blobs"))
    model.load_state_dict(run.wait().state_dict)
    options = "--job", str(run.id), "--access-token", "secret"
    with serving_command(network, *options) as (process, served):
        number = served["job"]
        assert served["name"] == "three-blobs"
        found = infer(served, ROWS, Authorization="Bearer secret")
        torch.testing.assert_close(found, model(ROWS).detach())
        with pytest.raises(urllib.error.HTTPError, match="401"):
            infer(served, ROWS)

        process.send_signal(signal.SIGUSR1)
        eventually(lambda: "2 of at most 2" in tdml(network, "status", number).output, 60)
        assert "serving" in tdml(network, "status").output
        described = fetch(f"{network.api_url}/v1/jobs/{number}")
        assert described["service"]["window_seconds"] == 5 and described["loss"] is None
        assert fetch(f"{network.api_url}/v1/jobs/{number}/rounds")["items"]
        refused = tdml(network, "fetch", number, "-o", tmp_path)
        assert refused.exit_code == 1 and "is a service" in refused.output

        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    settled = json.loads(tdml(network, "status", number, "--follow", "--json").stdout)
    assert (settled["service"], settled["status"], settled["slashed"]) == (True, "cancelled", {})


@pytest.mark.exhaustive
def test_a_service_whose_owner_is_killed_winds_up_and_pays_for_its_work(network, client, tmp_path):
    (file := tmp_path / "model.py").write_text(MODEL_FILE)
    with serving_command(network, file) as (_, served):
        torch.testing.assert_close(infer(served, ROWS), small_model()(ROWS).detach())
    eventually(lambda: job_of(client, served["job"]).settled, 90)
    job = job_of(client, served["job"])
    assert "owner" in job.end_note and not job.slashed
    assert len(job.payouts) == 3 and sum(job.payouts.values()) + job.refund == job.budget
