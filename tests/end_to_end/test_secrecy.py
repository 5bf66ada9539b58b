"""One job, held in mid-run with every connection recorded, and searched for what it must hide."""

import base64
import dataclasses
import os
import signal
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
import torch

from tdml.core.tensors import pack
from tdml.crypto.keys import Identity
from tdml.protocol.metadata import cuts_of
from tdml.protocol.terms import Role
from tdml.rpc import Peer, PeerUnreachableError, RefusedError, framing
from tdml.rpc.transfer import download
from tdml.services import messages
from tdml.services.job_vaults import FOLDS, MODELS, shard_name
from tdml.services.remote_job import RemoteJob
from tdml.storage.folder import FolderStore
from tdml.training.parts import Snapshot
from tdml_client.session import Session
from tdml_node.settings import DEV_PASSWORD
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.end_to_end.networks import QuickNetwork
from tests.rpc.proxy import Proxy
from tests.rpc.test_channel_security import OK, UNAUTHENTICATED, Connection
from tests.wallets import seeded_wallet

pytestmark = pytest.mark.slow

MARKER = torch.tensor([0.31415927, -0.27182817, 0.16180340, -0.14142136, 0.57721566, 0.69314718])
PUBLIC_NAME = "a-public-job-name"


class RecordedNetwork(QuickNetwork):
    """The chain and every node that listens are reached through proxies."""

    def _deployment(self):
        self.chain_proxy = self._cleanup.enter_context(Proxy(urlsplit(super().rpc_url).port))
        self.proxies = {}
        return super()._deployment()

    @property
    def rpc_url(self):
        return f"http://{self.chain_proxy.endpoint}"

    def _settings(self, role, number):
        settings = super()._settings(role, number)
        if role is Role.TRAINER:
            return settings
        proxy = self.proxies[settings.home] = self._cleanup.enter_context(Proxy(None))
        return dataclasses.replace(settings, advertise=proxy.endpoint)

    def _start(self):
        super()._start()
        for node in self.nodes:
            if node.home in self.proxies:
                (self.proxies[node.home].port,) = listening_ports(node)


def listening_ports(node):
    sockets = psutil.Process(node.pid).net_connections()
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


def shows(data, secret):
    """Whether the secret is there as it is, in hex, or in base64 at any alignment."""
    forms = [secret, secret.hex().encode()]
    forms += [base64.b64encode(secret[skip:])[:-4] for skip in range(3)]
    return any(form in data for form in forms)


def contents(folder):
    found = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            found[path] = path.read_bytes()
    return found


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    model, train, validation = small_model(), blobs(256), blobs(64, seed=1)
    model[0].requires_grad_(False)  # so that this copy of the marker lasts from round to round
    for rows in (train[0], validation[0], *(model[n].weight.detach() for n in (0, 2, 4, 6))):
        rows[:, : len(MARKER)] = MARKER
    settings = {"name": PUBLIC_NAME, "pipelines": 1, "stages": 3, "rounds": 1000}
    job = small_job(model, train=train, validation=validation, round_timeout=600, **settings)
    with RecordedNetwork(servers=1, trainers=4) as network:
        run = network.client().submit(job)
        next(run.follow())
        # Nodes delete a job's blobs when it ends. With its relay paused, this one stays open.
        os.kill(network.of_role("server")[0].pid, signal.SIGSTOP)

        def view(account):
            """The job as the holder of a key can fetch it."""
            session = Session(network.rpc_url, network.contract, account, DEV_PASSWORD)
            network._cleanup.callback(session.close)
            state, store = session.job(run.id), tmp_path_factory.mktemp("blobs")
            peers = session.contracts.domain, session.identity, session.directory
            return session, RemoteJob(state, *peers, FolderStore(store))

        session, owner = view(None)
        state = session.watch.ledger.jobs[run.id]
        nodes = {node.address: node for node in network.of_role("trainer")}
        yield SimpleNamespace(
            network=network,
            job=job,
            run=run,
            view=view,
            session=session,
            owner=owner,
            stages=[nodes.pop(address) for address in state.pipelines[0].trainers],
            unhired=next(iter(nodes.values())),
            cuts=cuts_of(state.pipelines[0]),
            validator=session.directory.listing(state.terms.validator),
        )


def test_the_marker_is_in_no_traffic_no_block_and_no_folder(scene, tmp_path):
    marker, network = MARKER.numpy().tobytes(), scene.network
    assert shows((scene.run.fetch(tmp_path) / "model.safetensors").read_bytes(), marker)
    assert shows(b"".join(pack({"rows": scene.job.train[0]})), marker)

    traffic = [proxy.traffic for proxy in network.proxies.values()]
    assert len(traffic) == 2 and min(map(len, traffic)) > 20_000
    assert shows(network.chain_proxy.traffic, PUBLIC_NAME.encode())
    assert not any(shows(each, marker) for each in (*traffic, network.chain_proxy.traffic))

    files = contents(network.home)
    chain = b"".join(contents(network.home / "chain").values())
    assert shows(chain, PUBLIC_NAME.encode())
    for holder in (*network.of_role("validator"), scene.stages[0]):
        held = {path.parent.name for path in files if path.is_relative_to(holder.home)}
        assert {MODELS, shard_name(0)} <= held
    assert [path for path, data in files.items() if shows(data, marker)] == []


def test_a_middle_stage_holds_no_rows_and_only_its_own_weights(scene):
    spec, files = scene.owner.spec, contents(scene.stages[1].home)
    scene.session.watch.catch_up()
    own = set()
    for attempt in scene.session.watch.ledger.jobs[scene.run.id].attempts:
        parts = scene.owner.fetch_model(attempt.start_model).parts
        own |= {attempt.start_model, *(parts[n] for n in spec.held_parts(scene.cuts, 1))}
    assert 0 < len(spec.held_parts(scene.cuts, 1)) < len(spec.parts) - 1
    held = {path.stem for path in files if path.parent.name == MODELS and path.name[0] != "."}
    assert held and held <= own
    assert not {path.stem for path in files} & set(spec.shards[0].digests)


def test_the_validator_gives_each_seat_only_what_its_stage_needs(scene):
    spec, job = scene.owner.spec, scene.session.watch.ledger.jobs[scene.run.id]
    scene.owner.fetch_model(job.model)
    parts = Snapshot.read(job.model, scene.owner.vaults[MODELS]).parts
    (frozen,) = [parts[number] for number, part in enumerate(spec.parts) if not part.mutable]
    wanted = {shard_name(0): spec.shards[0].digests, MODELS: [frozen], FOLDS: spec.folds[0].digests}

    def granted(node):
        _, remote = scene.view(node.home / "keystore.json")
        for name, digests in wanted.items():
            vault = scene.view(None)[1].vaults[name]  # empty, so that the validator is asked
            with suppress(RefusedError):
                download(remote.validator, f"{job.id}/{name}", digests, vault, limit_bytes=2**20)
                yield name

    assert [list(granted(node)) for node in scene.stages] == [
        [shard_name(0), MODELS],
        [],
        [shard_name(0)],
    ]
    assert list(granted(scene.unhired)) == []
    middle_keys = scene.view(scene.stages[1].home / "keystore.json")[1].vaults
    assert MODELS in middle_keys and shard_name(0) not in middle_keys and FOLDS not in middle_keys


def test_an_unhired_caller_gets_no_key(scene):
    for account in (seeded_wallet(), scene.unhired.home / "keystore.json"):
        with pytest.raises(RefusedError, match="is not hired"):
            scene.view(account)[1].fetch_keys()


def test_trainers_only_dial_out(scene):
    assert not any(map(listening_ports, scene.stages))


def test_a_listener_with_another_certificate_is_refused(scene):
    expected = Identity(seeded_wallet()).certificate
    with (
        Peer(scene.session.wallet, scene.validator.endpoint, expected) as peer,
        pytest.raises(PeerUnreachableError, match="does not hold the expected certificate"),
    ):
        peer.call(messages.GET_KEYS, messages.KeyRequest(scene.run.id), timeout=30)


def test_a_credential_is_refused_on_another_connection(scene):
    listing, session = scene.validator, scene.session
    call = list(framing.write(messages.KeyRequest(scene.run.id, session.identity.sealing_key)))
    place = listing.endpoint, listing.certificate
    with Connection(*place) as own, Connection(*place) as other:
        credential = own.sign_in(session.wallet)
        assert other.send(credential, messages.GET_KEYS, call)[0] == UNAUTHENTICATED
        assert own.send(credential, messages.GET_KEYS, call)[0] == OK
