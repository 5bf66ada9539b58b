"""The `tdml` command, as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from safetensors.torch import load_file

from tdml.chain.connection import Connection
from tdml.chain.dev import fund
from tdml.crypto.keys import save_keystore
from tdml_client import JobError
from tdml_client.cli import main
from tests.end_to_end.jobs import small_job, small_model
from tests.end_to_end.networks import QuickNetwork
from tests.wallets import seeded_wallet

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tdml_client.cli"]


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tdml_client.local.LocalNetwork", QuickNetwork)
    for name in ("path", "argv"):  # reading a job file changes both
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))


@pytest.fixture
def configured(network, monkeypatch):
    monkeypatch.setenv("TDML_RPC_URL", network.rpc_url)
    monkeypatch.setenv("TDML_CONTRACT", network.contract)


def tdml(*arguments, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def answer(*arguments, exit_code=0):
    return json.loads(tdml(*arguments, "--json", exit_code=exit_code).stdout)


def job_file(**settings):
    Path("job.py").write_text(
        "from tests.end_to_end.jobs import small_job\n"
        f"print('chatter')\njob = small_job(**{settings!r})\n"
    )
    return "job.py"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--adversary" in done.stdout and "click" in imported
    assert not imported & {"torch", "numpy", "grpc", "eth_account", "rich"}


def test_the_demo_learns_names_the_cheat_and_pays_the_rest():
    shown = tdml("demo", "--json")
    result = json.loads(shown.stdout)
    (cheat,) = result["adversaries"]
    assert result["accuracy"] >= 0.95
    assert list(result["slashed"]) == [cheat] and int(result["slashed"][cheat]) > 0
    first, *_, last = result["rounds"]
    assert first["verdicts"][cheat] == "fraud"
    assert len(last["verdicts"]) == 8 and cheat not in last["verdicts"]
    assert all(int(result["payouts"][address]) > 0 for address in last["verdicts"])
    assert int(result["payouts"].get(cheat, 0)) == 0
    assert sum(map(int, [*result["payouts"].values(), result["refund"]])) == int(result["budget"])
    for words in ("Alpaydin", "Round 5", f"Slashed: trainer {cheat}", "balance to the wei"):
        assert words in shown.stderr


def test_run_sizes_a_network_to_the_job_and_writes_a_model_that_loads():
    result = answer("run", job_file(stages=2, pipelines=1), "--adversary", "scale", "-o", "out")
    assert result["status"] == "completed"
    assert result["slashed"].keys() == result["adversaries"].keys() != set()
    small_model().load_state_dict(load_file("out/model.safetensors"))


def test_plan_gives_a_split_and_a_cost_that_add_up_or_says_what_does_not_fit():
    plan = answer("plan", job_file(stages=3))
    assert plan["stages"][0]["first_layer"] == "0" and plan["arithmetic"] == "native"
    assert len(plan["stages"]) == 3 and sum(s["share_bps"] for s in plan["stages"]) == 10_000
    sizes = plan["sizes"]
    assert list(sizes) == ["trainer 0", "trainer 1", "trainer 2", "server", "validator"]
    assert sizes["trainer 2"]["memory_bytes"] == plan["stages"][2]["memory_bytes"]
    assert sizes["server"]["up_bytes"] > 0 and sizes["validator"]["disk_bytes"] > 0
    cost = {name: int(wei) for name, wei in plan["cost"].items()}
    assert sum(cost[name] for name in ("trainers", "servers", "validator", "reserve")) == 10**18
    refusal = tdml("plan", "job.py", "--trainer-memory", "10MiB", exit_code=1).stderr
    assert "Cannot fit the model in 3 stages" in refusal and "offers 10" in refusal
    portable = job_file(arithmetic="portable-fast")
    assert answer("plan", portable)["arithmetic"] == "portable-fast"
    assert "in portable-fast arithmetic" in " ".join(tdml("plan", portable).stdout.split())


def test_the_example_job_file_plans():
    assert "3 pipelines of 1 stage" in tdml("plan", ROOT / "examples/digits_job.py").stdout


def test_a_job_is_submitted_followed_fetched_and_verified_at_the_planned_cost(configured):
    cost = answer("plan", job_file())["cost"]
    job = answer("submit", "job.py")["job"]
    result = answer("status", job, "--follow")
    assert [each["number"] for each in result["rounds"]] == [1, 2]
    assert result["refund"] == cost["reserve"]
    status = answer("status", job)
    assert (status["status"], status["digest"]) == ("completed", result["digest"])
    assert status["arithmetic"] == "native"
    assert job in [each["job"] for each in answer("status")["jobs"]]

    fetched = answer("fetch", job, "--evidence")
    small_model().load_state_dict(load_file(model := Path(fetched["model"])))
    assert answer("verify", fetched["folder"], "--replay")["ok"]
    model.write_bytes(model.read_bytes()[:-1] + b"\x7f")
    assert answer("verify", fetched["folder"], exit_code=1)["problems"]
    assert "settled" in tdml("appeal", job, 1, exit_code=1).stderr
    shown = tdml("cancel", job).stdout
    assert "nothing to cancel" in shown and "  cost " in shown and "slashed    nothing" in shown


def test_an_appeal_against_an_honest_round_is_lost():
    with QuickNetwork(servers=1, trainers=1, validators=2) as network:
        run = network.client().submit(small_job(pipelines=1, rounds=1, appeal_window=600))
        list(run.follow())
        assert answer("appeal", run.id, 1, "--rpc-url", network.rpc_url)["ruling"] == "upheld"
        where = "--rpc-url", network.rpc_url
        assert "panel      named: 0x" in tdml("status", run.id, *where).stdout

        small = small_job(pipelines=1, standby=True, budget="1000000000 wei")
        said = " ".join(network.client().quote(small).warnings)
        assert "Nobody can then appeal, or demand the model" in said
        with pytest.raises(JobError, match="this network pays in ether"):
            network.client().quote(small_job(budget="25 USDC"))


def test_only_a_jobs_owner_cancels_it_and_its_name_stays_text(configured, network):
    save_keystore("key.json", wallet := seeded_wallet(), "secret", light=True)
    fund(Connection(network.rpc_url), wallet.address, 2 * 10**18)
    Path("password").write_text("secret\n")
    account = ["--keystore", "key.json", "--password-file", "password"]
    name, allow = "[red]a[/b]:smile:\x1b[2J", [seeded_wallet().address]
    path = job_file(name=name, allow=allow, arithmetic="portable")
    job = answer("submit", path, *account)["job"]
    for shown in (tdml("status").stdout, tdml("status", job).stdout):
        assert "[red]a[/b]:smile: [2J" in shown
    assert "arithmetic portable" in " ".join(shown.split())
    assert answer("status", job)["arithmetic"] == "portable"
    assert "password" in tdml("cancel", job, *account[:2], exit_code=1).stderr
    assert "client" in tdml("cancel", job, exit_code=1).stderr
    ended = answer("cancel", job, *account)
    assert (ended["status"], ended["refund"]) == ("cancelled", ended["budget"])


def test_a_mistake_gets_one_line_and_an_exit_code(configured):
    Path("empty.py").touch()
    for arguments, exit_code, words in [
        (["plan", "empty.py"], 1, "sets no `job`"),
        (["run", job_file(top_k=3)], 1, "top_k is 3"),
        (["demo", "--adversary", "gremlin"], 1, "Choose from: zero"),
        (["status", 9999], 1, "There is no job 9999"),
        (["plan", "job.py", "--trainer-memory", "8 bananas"], 2, "'8 GiB'"),
    ]:
        assert words in tdml(*arguments, exit_code=exit_code).stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGINT,
        pytest.param(signal.SIGTERM, marks=pytest.mark.exhaustive),
        pytest.param(signal.SIGHUP, marks=pytest.mark.exhaustive),
    ],
)
def test_a_signal_leaves_no_process_and_no_folder_behind(number):
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [*COMMAND, "run", job_file(rounds=1000, pipelines=1)],
            env=os.environ | {"TMPDIR": scratch},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
            preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
        ) as command,
    ):
        try:
            assert any(line.startswith("Round 1") for line in command.stdout)
            family = psutil.Process(command.pid).children(recursive=True)
            os.killpg(command.pid, number)
            assert "Traceback" not in command.stdout.read()
            assert command.wait() == (129 if number == signal.SIGHUP else 130)
        finally:
            command.kill()
        assert len(family) >= 8
        assert [each for each in family if each.is_running() and each.status() != "zombie"] == []
        assert list(Path(scratch).glob("tdml-*")) == []
