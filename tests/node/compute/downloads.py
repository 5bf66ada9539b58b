"""A validator's real service over rounds that the arena plays, and seats that download from it."""

from contextlib import ExitStack
from types import SimpleNamespace

import torch
from msgspec.structs import replace
from torch import nn

from benchmarks.byzantine.arena import DOMAIN, Arena, Attempt, wallet_of
from tdml.core import encode
from tdml.crypto.keys import Identity
from tdml.modes import mode_of
from tdml.protocol.state import Stamp
from tdml.rpc import Peer
from tdml.rpc.blob_routes import PortRoute
from tdml.services.job_vaults import MODELS, REPORTS, SPEC, JobVaults, work_name
from tdml.services.remote_job import RemoteJob
from tdml.storage.folder import FolderStore
from tdml.training.parts import Snapshot
from tdml_node.compute.held_model import HeldModel
from tdml_node.validator.service import ValidatorService
from tests.end_to_end.jobs import small_job
from tests.judging.arenas import play
from tests.node.validator.test_deadlines import HIRING
from tests.rpc.proxy import Proxy

WIDTH = 256


def two_matrices():
    """Nearly all of it is in two matrices."""
    torch.manual_seed(0)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return nn.Sequential(nn.Linear(12, WIDTH), nn.Tanh(), *hidden, nn.Linear(WIDTH, 3))


def wide_job(model=None, **settings):
    model = two_matrices() if model is None else model
    trained = [each for each in model.parameters() if each.requires_grad]
    defaults = {
        "optimizer": torch.optim.SGD(trained, lr=0.01),
        "compression": "sparse",
        "pipelines": 3,
        "stages": 1,
        "rounds": 20,
        "steps_per_round": 1,
        "outer_momentum": 0.5,
        "audit_rate": 0,
    }
    return small_job(model, **defaults | settings)


class Site(ExitStack):
    def __init__(self, folder, job):
        super().__init__()
        self.folder, self.arena = folder, Arena(job)
        self.attempt, spec = Attempt(self.arena), self.arena.spec
        self.vaults = JobVaults.create(FolderStore(folder / "validator", synced=False), 0)
        wallet, start = wallet_of("validator"), self.arena.start
        stored = self.vaults[SPEC].put(encode(spec))
        terms = replace(HIRING.terms, validator=wallet.address, spec=stored, model=start)
        self.jobs = {1: replace(HIRING, id=1, terms=terms, notice=encode(self.arena.notice))}
        self._open(start, ())
        self.model_bytes = sum(part.size_bytes for part in spec.parts)

        held = SimpleNamespace(spec=spec, mode=mode_of(spec), vaults=self.vaults)
        held.is_enrolled = lambda job, seat: True
        watch = SimpleNamespace(
            ledger=SimpleNamespace(jobs=self.jobs), notify=list, catch_up=list, refresh=list
        )
        self.identity = Identity(wallet)
        node = SimpleNamespace(
            address=wallet.address,
            identity=self.identity,
            watch=watch,
            job=self.jobs.get,
            store=self.vaults.store,
            settings=SimpleNamespace(bind="127.0.0.1:0", presigned_urls=True),
            contracts=SimpleNamespace(domain=DOMAIN),
        )
        self.service = ValidatorService(
            node, SimpleNamespace(job=lambda _: held), self.arena.executor
        )
        self.port = self.service.listener.start()
        self.callback(self.service.listener.stop)

    @property
    def job(self):
        return self.jobs[1]

    def amend(self, **changes):
        self.jobs[1] = replace(self.job, **changes)

    def snapshot(self):
        return Snapshot.read(self.job.model, self.vaults[MODELS])

    def seat(self, pipeline=0, stage=0):
        return Downloader(self, self.attempt.seat(pipeline, stage))

    def advance(self, *seats):
        """Play and close a round. Those seats hold their own updates, as if they had trained."""
        attempt, state = play(self.attempt), self.job.current
        report = attempt.judge()
        assert report.advanced
        self.attempt = attempt.following(report)
        for finding in (each for each in report.findings if each.delivery):
            for digest in (finding.delivery, *attempt.deliveries[finding.address].update.digests):
                self.vaults[work_name(state)].put(attempt.context.stores.artifacts.get(digest))
        closed = attempt.context.attempt
        outcome = replace(closed.outcome, report=self.vaults[REPORTS].put(encode(report)))
        closed = replace(closed, outcome=outcome, opened=state.opened)
        self._open(report.model, (*self.job.history, closed))
        for seat in seats:
            seat.finish(closed, attempt.deliveries[seat.seat.address])
        return attempt.deliveries

    def _open(self, model, history):
        for digest in (model, *Snapshot.read(model, self.arena.models).digests):
            self.vaults[MODELS].put(self.arena.models.get(digest))
        current = replace(self.attempt.context.attempt, opened=Stamp(len(history) + 1, 0, ""))
        self.amend(model=model, history=history, current=current, pipelines=current.pipelines)


class Downloader:
    def __init__(self, site, seat):
        self.site, self.seat, self.tamper = site, seat, lambda arguments: arguments
        self.wire = site.enter_context(Proxy(site.port, record=False))
        wallet, certificate = site.attempt.wallets[seat.address], site.identity.certificate
        peer = site.enter_context(Peer(wallet, self.wire.endpoint, certificate))
        directory = SimpleNamespace(peer=lambda _: peer, blobs=lambda _: PortRoute(peer))
        store = FolderStore(site.folder / seat.address, synced=False)
        self.remote = RemoteJob(site.job, DOMAIN, None, directory, store)
        self.remote.vaults = JobVaults(store, site.vaults._keys)
        self.remote.spec  # noqa: B018
        self.restart()

    def restart(self):
        self.model = HeldModel(self.remote, lambda: self.site.job, self._in_worker)

    def finish(self, closed, delivery):
        name = work_name(closed)
        for digest in delivery.update.parts.values():
            self.remote.vaults[name].put(self.site.vaults[name].get(digest))
        self.model.keep_update(closed, lambda: delivery)
        self.remote.vaults.delete(name)

    def obtain(self):
        """Get the open round's model, check it, and say how many models' worth was downloaded."""
        before, context = self.wire.down.size_bytes, self.remote.context(self.site.job.current)
        digests = self.model.obtain(context, context.task(self.seat), lambda: True)
        self.model._await_prefetch(lambda: True)
        self.model.release(keep={self.site.job.model})
        for digest in digests:
            self.remote.vaults[MODELS].verify(digest)
        return (self.wire.down.size_bytes - before) / self.site.model_bytes

    def _in_worker(self, function, *arguments, wanted):
        return function(*self.tamper(arguments))
