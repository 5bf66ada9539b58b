import codecs
import json
import socket
import subprocess
import sys

import psutil
import pytest
import urllib3

from tdml.chain.dev import dev_wallet
from tdml.core import units
from tdml.crypto.keys import keystore_address, save_keystore
from tdml_node.runtime.registration import price_of
from tdml_node.settings import DEV_STAKE, ETHER
from tdml_node.workers import hardware
from tests.node.commands import URL, Command
from tests.wallets import seeded_wallet

GIB = 2**30


@pytest.fixture
def started(monkeypatch):
    """The settings of each daemon that would have started, on a machine of a known size."""
    settings = []
    monkeypatch.setattr("tdml_node.daemons.run_daemon", lambda given, *_: settings.append(given))
    monkeypatch.setattr(hardware, "memory_bytes", lambda: 16 * GIB)
    monkeypatch.setattr(hardware, "cores", lambda: 6)
    monkeypatch.setattr(hardware, "free_card_bytes", lambda *_: None)
    return settings


def test_help_imports_nothing_heavy():
    script = "import sys, tdml_node.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "grpc", "eth_utils", "web3", "fastapi"} & set(loaded)


def test_a_local_network_starts_its_fork_servers_before_any_slow_import():
    script = "import sys, tdml_client.local, tdml_node.localnet.entrypoints; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "grpc", "web3", "eth_account", "fastapi"} & set(loaded)


def test_one_command_makes_a_key_stakes_reports_and_stops_cleanly(chain_url, tmp_path):
    flags = ["--rpc-url", chain_url, "--metrics", "127.0.0.1:0", "--log-format", "json"]
    with Command(tmp_path, "validator", *flags) as node:
        address, url = node.address(), node.says(URL)
        assert keystore_address(tmp_path / "tdml/chain-1337/validator/keystore.json") == address
        assert urllib3.request("GET", f"{url}/healthz").json() == {"status": "ok"}
        metrics = urllib3.request("GET", f"{url}/metrics").data.decode()
        assert f"tdml_node_stake_wei {float(DEV_STAKE)}\n" in metrics
        assert address in metrics
        family = psutil.Process(node.process.pid).children(recursive=True)
        assert node.terminate() == 0
    assert family
    assert not any(process.is_running() for process in family)
    assert json.loads(node.log.splitlines()[-1])["message"] == "Stopped."


def test_elsewhere_it_names_the_address_and_the_amount(real_url, contract, tmp_path):
    flags = ["--rpc-url", real_url, "--contract", contract, "--stake", "0.5ether"]
    with Command(tmp_path, "trainer", *flags, TDML_PASSWORD="hunter two") as node:
        assert node.process.wait() == 1
    address = keystore_address(tmp_path / "tdml/chain-4242/trainer/keystore.json")
    assert f"Send 0.51 ether to {address}" in node.log
    assert "hunter two" not in node.log


def test_the_defaults_share_out_the_machine(tdml_node, started, contract, monkeypatch):
    tdml_node("trainer", "--max-jobs", 2)
    monkeypatch.setattr(hardware, "free_card_bytes", lambda *_: 10 * GIB)
    tdml_node("trainer")
    tdml_node("trainer", "--device", "cpu")
    assert [(each.device, each.memory_bytes, each.threads) for each in started] == [
        ("cpu", 4 * GIB, 3),
        ("cuda", 9 * GIB, 1),
        ("cpu", 8 * GIB, 6),
    ]
    assert (started[0].contract, started[0].stake) == (contract, DEV_STAKE)


def test_ranks_take_cards_only_if_there_is_one_for_each(tdml_node, started, monkeypatch):
    two_cards = dict.fromkeys(["cuda", "cuda:0", "cuda:1"], GIB)
    monkeypatch.setattr(hardware, "free_card_bytes", lambda _, card: two_cards.get(card))
    for ranks in "23":
        assert tdml_node("trainer", LOCAL_WORLD_SIZE=ranks).exit_code == 0
    assert [each.device for each in started] == ["cuda", "cpu"]
    too_few = tdml_node("trainer", "--device", "cuda", LOCAL_WORLD_SIZE="3")
    assert "3 ranks need a card each" in too_few.output
    shared = tdml_node("trainer", "--device", "cuda:1", LOCAL_WORLD_SIZE="2")
    assert "would put 2 ranks on one card" in shared.output


def test_buckets_have_their_options(tdml_node, started):
    assert tdml_node("trainer", "--trusted-buckets", "MinIO:9000,10.0.0.5:80").exit_code == 0
    assert tdml_node("validator", "--no-presigned-urls").exit_code == 0
    trainer, validator = started
    assert trainer.presigned_urls and trainer.trusted_buckets == {"minio:9000", "10.0.0.5:80"}
    assert not (validator.presigned_urls or validator.trusted_buckets)
    refused = tdml_node("trainer", "--trusted-buckets", "http://minio")
    assert refused.exit_code == 2 and "host:port" in refused.output


def test_prices_and_panels_have_their_options(tdml_node, started):
    assert tdml_node("validator").exit_code == 0
    flags = "--price", "2 gwei", "--no-panels", "--trusted-panel", dev_wallet(3).address
    assert tdml_node("validator", *flags).exit_code == 0
    usual, chosen = started
    assert usual.panels and not usual.any_panel and not usual.any_budget
    assert price_of(usual, units.ETHER).per_petaflop == ETHER // 1000
    assert price_of(chosen, units.ETHER).per_petaflop == 2 * 10**9
    assert (chosen.panels, chosen.trusted_panel) == (False, {dev_wallet(3).address})
    assert "pays in ether" in tdml_node("trainer", "--gas-rate", "1 ether").output
    assert tdml_node("trainer", "--price", "0.5").exit_code == 2
    refused = tdml_node("trainer", "--price", "1 USDC")
    assert refused.exit_code == 2 and "Traceback" not in refused.output
    assert "--price" in refused.output and "pays in ether" in refused.output


def test_settings_work_as_people_type_them(tdml_node, started, chain_url, contract):
    panel = [dev_wallet(3).address, dev_wallet(4).address]
    result = tdml_node(
        *("trainer", "--stake", "1 ETH", "--min-wage", "0.5ether", "--memory", "8GB"),
        *("--disk", "8 GiB", "--contract", contract.lower(), "--rpc-url", f"{chain_url}/"),
        TDML_TRUSTED_PANEL=", ".join(panel).lower(),
    )
    assert result.exit_code == 0, result.output
    (got,) = started
    assert (got.stake, got.min_wage) == (ETHER, ETHER // 2)
    assert (got.memory_bytes, got.disk_bytes) == (8 * 10**9, 8 * GIB)
    assert (got.contract, got.trusted_panel) == (contract, set(panel))


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")],
)
def test_files_work_as_windows_saves_them(tdml_node, started, tmp_path, mark, encoding):
    lines = "TDML_STAKE=2 ETH\r\n# mine\r\nTDML_PASSWORD_FILE=~/word\r\nTDML_THREADS=5\r\n"
    (tmp_path / ".env").write_bytes(mark + lines.encode(encoding))
    (tmp_path / "word").write_bytes(mark + "pä ss \r\n".encode(encoding))
    result = tdml_node("trainer", TDML_THREADS="3", HOME=str(tmp_path))
    assert result.exit_code == 0, result.output
    assert (started[0].stake, started[0].password, started[0].threads) == (2 * ETHER, "pä ss ", 3)


@pytest.mark.parametrize("line", ["TDML_STAKE: s3cret", 'TDML_STAKE="s3cret', "tdml_stake=s3cret"])
def test_a_broken_setting_is_never_skipped_or_quoted(tdml_node, started, tmp_path, line):
    (tmp_path / ".env").write_text(f"another tool's line\n\n{line}\n")
    result = tdml_node("trainer")
    assert (result.exit_code, started) == (1, [])
    assert "line 3 of .env. Write TDML_STAKE=value" in result.output
    assert "s3cret" not in result.output


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["trainer", "--stake", "0,5 ether"], 2, "a comma is ambiguous"),
        (["trainer", "--memory", "8"], 1, "--memory is 8 B"),
        (["trainer", "--memory", "17 GiB"], 1, "16.0 GiB that cpu has"),
        (["trainer", "--device", "cuda:1"], 1, "no cuda:1 device"),
        (["trainer", "--device", "tpu"], 1, "Give auto, cpu, cuda or cuda:N"),
        (["trainer", "--contract", "0x" + "11" * 20], 1, "no TDML jobs contract"),
        (["trainer", "--password-file", "absent"], 1, "Cannot read the password file absent"),
        (["server", "--bind", "0.0.0.0:7000"], 1, "Nobody can dial 0.0.0.0"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(tdml_node, started, arguments, code, cause):
    result = tdml_node(*arguments)
    assert (result.exit_code, started) == (code, [])
    assert cause in result.output


def test_a_port_in_use_is_refused_before_anything_starts(tdml_node, started):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = tdml_node("server", "--bind", f"127.0.0.1:{port}")
        up = tdml_node("up", "--chain-port", 0, "--api-port", port)
    assert (server.exit_code, up.exit_code, started) == (1, 1, [])
    assert "already in use. Give another --bind" in server.output
    assert "already in use. Give another --api-port" in up.output


def test_real_money_gets_none_of_the_dev_defaults(tdml_node, started, real_url, contract, tmp_path):
    real = {"TDML_RPC_URL": real_url, "TDML_CONTRACT": contract, "TDML_PASSWORD": "secret"}
    save_keystore(tmp_path / "dev/keystore.json", seeded_wallet(), "secret", light=True)
    for arguments, changed, cause in [
        (["trainer"], {"TDML_CONTRACT": ""}, "Give --contract"),
        (["trainer"], {"TDML_PASSWORD": ""}, "needs a password"),
        (["trainer"], {"TDML_PASSWORD": "local"}, "everyone knows"),
        (["trainer", "--home", "dev"], {}, "is a dev key"),
        (["trainer", "--adversary", "zero"], {}, "would lose real stake"),
        (["server"], {}, "Give --advertise"),
        (["deploy"], {}, "give the owner's --keystore"),
    ]:
        result = tdml_node(*arguments, **real | changed)
        assert (result.exit_code, started) == (1, [])
        assert cause in result.output
    assert tdml_node("trainer", **real).exit_code == 0
    assert started[0].stake == ETHER


def test_a_public_key_is_refused_where_money_is_real(tdml_node, real_url, tmp_path):
    from eth_account import Account

    keystore = Account.encrypt(dev_wallet(0).secret, "secret", kdf="pbkdf2", iterations=2)
    (tmp_path / "key.json").write_text(json.dumps(keystore))
    result = tdml_node(
        "deploy", "--keystore", "key.json", TDML_RPC_URL=real_url, TDML_PASSWORD="secret"
    )
    assert result.exit_code == 1
    assert "whose key is public" in result.output


def test_replicas_take_folders_of_their_own_and_get_them_back(tdml_node, started, monkeypatch):
    def start_another(settings, *_):
        started.append(settings)
        if len(started) < 3:
            tdml_node("trainer", "--replica", "--home", "shared")

    monkeypatch.setattr("tdml_node.daemons.run_daemon", start_another)
    for _ in range(2):
        tdml_node("trainer", "--replica", "--home", "shared")
    assert [str(each.home) for each in started] == ["shared/1", "shared/2", "shared/3", "shared/1"]


def test_a_privacy_limit_can_be_a_variable_and_its_accounts_outlast_any_one_home(
    tdml_node, started, tmp_path, monkeypatch
):
    tdml_node("trainer", "--home", "own", TDML_MAX_EPSILON="3", TDML_DELTA="1e-6")
    (given,) = started
    assert (given.max_epsilon, given.delta) == (3.0, 1e-6)
    assert given.privacy_folder == tmp_path / "tdml/privacy"
    assert "must be above 0" in tdml_node("trainer", "--max-epsilon", "nan").output
    monkeypatch.setattr("tdml.privacy.accounting.find_spec", lambda _: None)
    assert "tdml[privacy]" in tdml_node("trainer", "--max-epsilon", 3).output
    assert len(started) == 1


def test_a_limit_on_epsilon_with_no_dataset_is_warned_of(tdml_node, started):
    pytest.importorskip("opacus")
    warning = "Without --dataset, --max-epsilon has no effect"
    assert warning in tdml_node("trainer", "--max-epsilon", 3).output
    assert warning not in tdml_node("trainer", "--max-epsilon", 3, "--dataset", "a=b").output
    assert len(started) == 2
