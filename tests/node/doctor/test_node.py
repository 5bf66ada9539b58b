"""Faults of a node's funds, addresses, folder and machine."""

import shutil
import socket

import pytest
import torch

from tdml.crypto.keys import save_keystore
from tdml.protocol.terms import Role
from tdml_node.doctor.gpus import why_no_gpu
from tdml_node.runtime.folder import NodeFolder
from tests.node.doctor.market import address, wallet_of
from tests.scheduling.postings import ETHER

exhaustive = pytest.mark.exhaustive


def test_a_sound_node_passes_and_nothing_is_written_or_sent(doctor, market, proxy, command):
    market.register("own", Role.SERVER, **market.listen("own"))
    (folder := NodeFolder(market.folder / "own")).claim("server")

    def files():
        return {each: each.stat().st_mtime_ns for each in market.folder.rglob("*")}

    before = files()
    found = doctor("--strict", url=proxy.url)
    assert found.exit_code == 0, found.faults
    assert {"reach.self", "reach.validators", "hiring.running", "rpc.pruning"} <= found.named("ok")
    assert files() == before and not any("send" in method for method in proxy.methods)
    flags = "--home", folder.path, "--rpc-url", proxy.url, "--contract", market.contract
    assert "As a server: 0 failed, 0 warning(s)." in command(*flags).output


def test_an_option_of_another_role_is_refused(command):
    refused = command("--advertise", "127.0.0.1:7000")
    assert refused.exit_code == 2 and "A trainer has no --advertise" in refused.output


@exhaustive
def test_too_little_ether_to_start_or_to_go_on(doctor, market, real):
    market.make_key()
    found = doctor("--stake", "0.5 ether", url=real.url)
    found.expect("funds.gas", "failed", f"cannot start.*Send 0.51 ether to {address('own')}")
    market.register("own", Role.VALIDATOR)
    price = market.connection.gas_price()
    for gas, status in ((10**5, "failed"), (10**7, "warning"), (10**9, "ok")):
        market.set_balance("own", gas * price)
        doctor("validator").expect("funds.gas", status, r"about [\d,]+ rounds")


@exhaustive
def test_a_ceiling_on_fees_below_or_near_the_price(doctor, market):
    head = market.connection.request("eth_getBlockByNumber", ["latest", False])
    below, near = int(head["baseFeePerGas"], 16) - 1, market.connection.gas_price() * 3 // 2
    doctor("--max-fee", f"{below} wei").expect("funds.ceiling", "failed", "raise --max-fee")
    doctor("--max-fee", f"{near} wei").expect("funds.ceiling", "warning", "Raise --max-fee")


@exhaustive
def test_an_address_at_which_nobody_or_somebody_else_answers(doctor, market):
    (folder := NodeFolder(market.folder / "own")).claim("server")
    own = market.listen("own")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{closed.getsockname()[1]}"
        causes = {nobody: "Cannot reach", market.endpoints["server"]: "expected certificate"}
        for endpoint, cause in causes.items():
            market.register("own", Role.SERVER, **own | {"endpoint": endpoint})
            doctor().expect("reach.self", "failed", cause)
        market.register("validator", Role.VALIDATOR, **own | {"endpoint": nobody})
        doctor().expect("reach.validators", "failed", f"0 of 1.*{address('validator')}")
        found = doctor("trainer", home=market.folder / "new")
    found.expect("reach.servers", "warning", "1 of 2")
    del folder


@exhaustive
def test_addresses_that_a_public_chain_cannot_use(doctor, market, real):
    """The node is not running, so none of them is dialled."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def advertising(*flags):
        return doctor("server", *flags, url=real.url)

    advertising().expect("reach.address", "failed", "Give --advertise")
    advertising("--advertise", f"localhost:{port}").expect("reach.address", "failed", "no other")
    found = advertising("--advertise", f"192.168.0.9:{port}", "--bind", f"127.0.0.1:{port}")
    found.expect("reach.address", "warning", "private network")
    found.expect("reach.self", "skipped")
    advertising("--bind", market.endpoints["server"]).expect("reach.address", "failed", "in use")


@exhaustive
def test_faults_of_the_folder_are_all_named_and_none_is_mended(doctor, market, real, tmp_path):
    market.register("own")
    home, privacy = tmp_path / "own", tmp_path / "privacy"
    privacy.mkdir()
    damaged = [home / "journal.json", home / "node.json", privacy / "accounts", tmp_path / "rows"]
    for path in damaged:
        path.write_text("{")
    flags = "--dataset", f"scans={damaged[-1]}", "--privacy-folder", privacy, "--disk", "1"
    (home / "blobs").mkdir()
    (home / "blobs/blob").write_text("kept")
    found = doctor("trainer", *flags, TDML_PASSWORD="wrong")
    found.expect("key", "failed", "Wrong password")
    found.expect("files", "failed", "journal.json is damaged.*delete")
    found.expect("files", "note", "node.json is damaged")
    found.expect("files", "failed", "privacy accounts.*Put the folder back")
    found.expect("dataset", "failed", "Cannot read the dataset")
    found.expect("disk.limit", "failed", "Raise --disk")
    found.expect("hiring.registered", "ok")
    assert {path.read_text() for path in damaged} == {"{"}
    doctor(TDML_PASSWORD="a secret").expect("key", "ok", "the password opens it")
    save_keystore(home / "keystore.json", wallet_of("own"), "local", light=True)
    doctor(url=real.url).expect("key", "failed", "dev key")
    (home / "keystore.json").write_bytes(bytes(400))
    doctor().expect("key", "failed", "keystore.json.*backup")


@exhaustive
def test_a_disk_that_is_full_or_no_folder(doctor, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    doctor("--store", tmp_path / "file/blobs").expect("disk.free", "failed", "can write to")
    usage = shutil.disk_usage(tmp_path)
    for free_bytes, status in ((2**20, "failed"), (2**29, "warning")):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, n=free_bytes: usage._replace(free=n))
        doctor().expect("disk.free", status, "Free some space")


@exhaustive
def test_each_replica_is_checked(doctor, market):
    for number in "12":
        NodeFolder(market.folder / "own" / number).claim("server")
    found = doctor("--replica")
    assert found.role == "server"
    for number in "12":
        found.expect("key", "warning", f"own/{number}: ")


@exhaustive
@pytest.mark.skipif(torch.cuda.is_available(), reason="It needs a machine with no GPU.")
def test_a_device_that_is_not_there_and_a_worker_that_cannot_compute(doctor, monkeypatch):
    found = doctor("--device", "cuda", "--stake", f"{ETHER} USDC")
    found.expect("profile.device", "failed", "no cuda device")
    found.expect("options", "failed", "pays in ether")
    found.expect("profile.portable", "ok")
    monkeypatch.setattr("tdml_node.runtime.portability.check_known_answers", wrong_answer)
    doctor("server").expect("profile.portable", "warning", "another digest")


def wrong_answer(device: str) -> None:
    raise ArithmeticError("A kernel gives another digest.")


CARD = {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}
DRIVER, CONTAINER = {"dev/nvidia0": ""}, {".dockerenv": ""}


@pytest.mark.parametrize(
    ("files", "has_cuda", "device", "hidden", "words"),
    [
        ({}, True, "auto", False, None),
        (CONTAINER, False, "auto", False, None),
        (CONTAINER, True, "auto", False, "built for a GPU"),
        (CONTAINER | CARD, False, "auto", False, "--gpus all"),
        (CARD, True, "auto", False, "no driver"),
        (CARD | DRIVER, False, "auto", False, "built without CUDA"),
        (CARD | DRIVER, True, "auto", True, "CUDA_VISIBLE_DEVICES"),
        (CARD | DRIVER, True, "cpu", False, "--device auto"),
        (CARD | DRIVER, True, "auto", False, "too old"),
    ],
)
def test_why_a_gpu_is_unused(tmp_path, monkeypatch, files, has_cuda, device, hidden, words):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: has_cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if hidden else "0")
    found = why_no_gpu(device, tmp_path)
    assert found is None if words is None else words in " ".join(found)
