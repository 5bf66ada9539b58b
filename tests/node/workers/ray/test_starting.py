"""What is settled before any Ray node is asked."""

import socket

import pytest
from msgspec.structs import replace

from tdml.core import TdmlError
from tdml.proof.profile import Profile
from tdml.storage.folder import FolderStore
from tdml_node.cli.defaults import _share_on_ray
from tdml_node.workers.ray import connection
from tdml_node.workers.ray.connection import parse_address
from tdml_node.workers.ray.executor import RayExecutor
from tdml_node.workers.ray.machines import Machine, choose_machines, describe_machine
from tdml_node.workers.ray.node_pool import pools_on, workers_on
from tdml_node.workers.ray.requests import RayError, RayNode
from tests.node.workers.ray.settings import settings


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(connection, "find_spec", lambda _: True)


@pytest.mark.parametrize(
    "address", ["head:10001", "http://head", "ray://", "ray://head:port", "ray://a:b@head", "auto"]
)
def test_an_address_that_is_not_ray_clients_is_refused(address):
    with pytest.raises(TdmlError, match=r"such as ray://"):
        parse_address(address)


def test_the_port_is_rays_usual_one_unless_it_is_given():
    assert parse_address("ray://head") == ("head", 10001)
    assert parse_address("ray://[::1]:7/") == ("::1", 7)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(connection, "find_spec", lambda _: None)
    with pytest.raises(TdmlError, match="`ray` extra"):
        parse_address("ray://head")


def test_a_head_that_does_not_listen_stops_the_start(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"ray://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(TdmlError, match=f"Cannot connect to Ray at {address}: .*refused"):
            RayExecutor(address, settings(), FolderStore(tmp_path))


def test_the_device_and_memory_are_the_clusters_and_not_this_machines():
    assert _share_on_ray(None, "auto", 1, None).device == "cpu"
    share = _share_on_ray(None, "cuda", 1, 2**50)
    assert (share.device, share.most_bytes) == ("cuda", 2**50)
    for device, memory, way_out in [("cuda:1", 1, "cpu or cuda"), ("cuda", None, "--memory")]:
        with pytest.raises(TdmlError, match=way_out):
            _share_on_ray(None, device, 1, memory)


def test_a_node_gets_as_many_workers_as_its_cpus_memory_and_cards_allow():
    node = RayNode("id", "here", cpus=12, cards=2, memory_bytes=5 * 2**30)
    assert workers_on(node, settings(workers=2)) == 2
    assert workers_on(node, settings(workers=9, threads=4)) == 3
    assert workers_on(node, settings(workers=9, memory_bytes=2**31)) == 2
    on_cards = settings(workers=9, threads=2, device="cuda", memory_bytes=2**36)
    assert (pools_on(node, on_cards), workers_on(node, on_cards)) == (2, 3)
    for flag, asked in {"--threads": {"threads": 13}, "--memory": {"memory_bytes": 2**33}}.items():
        with pytest.raises(RayError, match=flag):
            workers_on(node, settings(**asked))


def test_each_profile_is_left_to_one_kind_of_machine():
    new = Profile("2", "cpu", "avx512", 1)
    own, more = Machine(new, "a" * 64), Machine(new, "b" * 64)
    old = Machine(replace(new, instructions="avx2"), "c" * 64)
    assert choose_machines({more: 8, old: 4, own: 1}, own) == (own, old)
    assert choose_machines({more: 2, old: 4}, own) == (old, more)


def test_a_setting_that_changes_kernels_makes_another_machine_of_one_profile(monkeypatch):
    usual = describe_machine("cpu", 1)
    monkeypatch.setenv("MKL_NUM_THREADS", "3")
    assert describe_machine("cpu", 1) == usual
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    assert (other := describe_machine("cpu", 1)) != usual and other.profile == usual.profile
